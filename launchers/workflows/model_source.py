"""The model that a command acts with: a model folder, a run, a checkpoint, a Hub name, or a server's address."""

from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from wamkit.configs.errors import UserError
from wamkit.pipeline.inference.client import RemotePolicy, is_address

if TYPE_CHECKING:
    from wamkit.checkpoints.folder import ModelFolder
    from wamkit.pipeline.inference.policy import Policy

# The options of `Policy.from_pretrained` that commands take.
LOADING_OPTIONS = (
    "revision",
    "robot",
    "device",
    "text_device",
    "precision",
    "attention",
    "video_steps",
    "action_steps",
    "encoders",
    "clip",
    "allow_padding",
)
# These change how the same weights act.
ACTING_OPTIONS = ("precision", "video_steps", "action_steps", "clip")


@dataclass(frozen=True)
class ModelSource:
    """Where a model is, and how to load it. With a server's address, it never imports torch."""

    url: str
    options: dict[str, Any]  # those of LOADING_OPTIONS that are set

    @property
    def is_server(self) -> bool:
        """Whether `url` is a `ws://` address."""
        return is_address(self.url)

    @cached_property
    def folder(self) -> "ModelFolder":
        """The model, without its weights. It is opened once, so a run that goes on stays at one checkpoint."""
        from wamkit.checkpoints.folder import read_model

        return read_model(self.url, self.options.get("revision")).for_acting(self.options.get("robot"))

    def load(self) -> "Policy":
        """Returns the model as a policy in this process."""
        from wamkit.pipeline.inference.policy import Policy

        return Policy.from_pretrained(self.folder.url, **self.options)

    def connect(self) -> "closing[RemotePolicy]":
        """Returns a connection to the server, for a `with` block."""
        if self.options:
            raise UserError("a server has loaded its model already; give the loading options to `wam serve`")
        return closing(RemotePolicy(self.url))

    def horizon(self) -> int | None:
        """Returns the number of actions in a chunk, or None for a server that does not tell it."""
        if not self.is_server:
            return self.folder.spec.inputs.horizon
        with self.connect() as remote:
            horizon = remote.metadata.get("action_horizon")
        return horizon if isinstance(horizon, int) and horizon > 0 else None

    def max_delay(self) -> int:
        """Returns the longest action prefix that the model takes, which is 0 for a server that does not tell it."""
        if not self.is_server:
            return self.folder.spec.architecture.max_delay
        with self.connect() as remote:
            return remote.max_delay

    def acting_options(self) -> dict[str, Any]:
        """Returns those of `ACTING_OPTIONS` that the model is loaded with, as far as a server tells them."""
        options = self.options
        if self.is_server:
            with self.connect() as remote:
                told = remote.metadata.get("acting_options")
            options = told if isinstance(told, dict) else {}
        return {name: options[name] for name in ACTING_OPTIONS if name in options}

    def identity(self, preset: str | None = None) -> dict[str, Any]:
        """Returns the `weights_hash` and `model_id` that results record. A server must have that serve `preset`."""
        if not self.is_server:
            get = self.options.get
            config = self.folder.config
            # The step comes first, so that it is what an evaluation names when it refuses a run that has gone on.
            step = {"checkpoint_step": config.origin.step} if self.folder.checkpoint else {}
            return step | config.identity(get("precision"), bool(get("clip")), get("video_steps"), get("action_steps"))
        with self.connect() as remote:
            if remote.metadata.get("preset", preset) != preset:
                raise UserError(f"this benchmark needs {self.url} to be started with --preset {preset}")
            robot = {"robot": remote.metadata["robot"]} if "robot" in remote.metadata else {}
            return robot | {key: remote.metadata.get(key) for key in ("weights_hash", "model_id")}


def given_options(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the loading options among `values` that are set, such as those of a parsed command line."""
    options = {name: values.get(name) for name in LOADING_OPTIONS}
    return {name: value for name, value in options.items() if value is not None and value is not False}
