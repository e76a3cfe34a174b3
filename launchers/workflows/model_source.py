"""The model that a command acts with: a model folder, a Hub name, or a server's address."""

from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple

from wamkit.configs.errors import UserError
from wamkit.pipeline.inference.client import RemotePolicy, is_address

if TYPE_CHECKING:
    from wamkit.checkpoints.folder import ModelFolder
    from wamkit.pipeline.inference.policy import Policy

# The options of `Policy.from_pretrained` that commands take.
LOADING_OPTIONS = (
    "revision",
    "device",
    "text_device",
    "precision",
    "attention",
    "video_steps",
    "encoders",
    "clip",
    "allow_padding",
)


class ModelSource(NamedTuple):
    """Where a model is, and how to load it. With a server's address, it never imports torch."""

    url: str
    options: dict[str, Any]  # those of LOADING_OPTIONS that are set

    @property
    def is_server(self) -> bool:
        """Whether `url` is a `ws://` address."""
        return is_address(self.url)

    def read_folder(self) -> "ModelFolder":
        """Returns the model's folder, without loading its weights."""
        from wamkit.checkpoints.folder import read_model

        return read_model(self.url, self.options.get("revision"))

    def load(self) -> "Policy":
        """Returns the model as a policy in this process."""
        from wamkit.pipeline.inference.policy import Policy

        return Policy.from_pretrained(self.url, **self.options)

    def connect(self) -> "closing[RemotePolicy]":
        """Returns a connection to the server, for a `with` block."""
        if self.options:
            raise UserError("a server has loaded its model already; give the loading options to `wam serve`")
        return closing(RemotePolicy(self.url))

    def identity(self, preset: str | None = None) -> dict[str, Any]:
        """Returns the `weights_hash` and `model_id` that results record. A server must have that serve `preset`."""
        if not self.is_server:
            get = self.options.get
            return self.read_folder().config.identity(get("precision"), bool(get("clip")), get("video_steps"))
        with self.connect() as remote:
            if remote.metadata.get("preset", preset) != preset:
                raise UserError(f"this benchmark needs {self.url} to be started with --preset {preset}")
            return {key: remote.metadata.get(key) for key in ("weights_hash", "model_id")}


def given_options(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the loading options among `values` that are set, such as those of a parsed command line."""
    options = {name: values.get(name) for name in LOADING_OPTIONS}
    return {name: value for name, value in options.items() if value is not None and value is not False}
