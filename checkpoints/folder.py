"""A model folder: `config.json`, which is its manifest, the weights in safetensors files, and a model card."""

import hashlib
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field

from wamkit.checkpoints.tensors import TensorFiles
from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.model import Architecture
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage
from wamkit.configs.system.hub import Snapshot, hub_name

VERSION = 2
CONFIG = "config.json"
CARD = "README.md"
PLOT = "loss.png"
WEIGHTS = r"model-[0-9a-f]{8}-\d{5}-of-\d{5}\.safetensors"

Precision = Literal["fp32", "bf16"]
ActingPrecision = Literal[Precision, "fp8"]  # FP8 is made from the stored weights as they are loaded.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Origin(Frozen):
    """Where the weights came from. It is published, so it holds no path or bucket name."""

    kind: Literal["run", "import"]
    id: str  # of the run, or of the imported file
    step: int | None = None
    base_model: str | None = None  # on the Hub
    data: str | None = None
    recipe: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    metrics: dict[str, float] = {}  # noqa: RUF012


class ModelConfig(Frozen):
    """The content of a model folder's `config.json`."""

    spec: ModelSpec
    origin: Origin
    precision: Precision
    parameters: int
    weights_hash: str  # SHA-256 of the tensors' names and bytes, whatever files they are in
    files: list[Annotated[str, Field(pattern=r"^model[\w.-]*\.safetensors$")]]

    def acting_spec(self, video_steps: int | None) -> ModelSpec:
        """Returns the spec, changed to take `video_steps` video passes for each chunk if that is given."""
        stored = self.spec.architecture
        if video_steps in (None, stored.row.video_steps):
            return self.spec
        changed = validate(Architecture, stored.model_dump() | {"video_steps": video_steps})
        return self.spec.model_copy(update={"architecture": changed})

    def identity(self, precision: ActingPrecision | None, clip: bool, video_steps: int | None = None) -> dict[str, str]:
        """Returns the `weights_hash` and `model_id` that results record, for the model as loaded with these options.

        The same weights act differently with other shifts, statistics or precision, so the id covers all of those.
        """
        spec = self.acting_spec(video_steps).model_dump(exclude_defaults=True)
        acting = [self.weights_hash, spec, precision or self.precision, clip]
        digest = hashlib.sha256(json.dumps(acting, sort_keys=True).encode()).hexdigest()
        return {"weights_hash": self.weights_hash, "model_id": f"wam-{digest[:12]}"}


class ModelFolder(NamedTuple):
    """A model folder on disk, at a URL or on the Hub, as `read_model` opens it."""

    config: ModelConfig
    locate: Callable[[str], str]  # Returns a file's URL, after downloading it if the model is on the Hub.

    @property
    def spec(self) -> ModelSpec:
        """All that acting needs besides the weights."""
        return self.config.spec

    def tensors(self) -> TensorFiles:
        """Opens the weights. A Hub model's are downloaded now."""
        return TensorFiles([self.locate(name) for name in self.config.files])


def read_model(source: str | os.PathLike[str], revision: str | None = None) -> ModelFolder:
    """Opens the model at the folder, URL or Hub name `source`, at a Hub `revision`. It reads no weights yet."""
    source = os.fspath(source)
    locate: Callable[[str], str] = partial(storage.join, storage.absolute(source))
    if name := hub_name(source, revision):
        locate = Snapshot(name).download
    elif not storage.exists(source):
        hint = f"; if it is on the Hub, write hf://{source}" if hub_name(f"hf://{source}") else ""
        raise UserError(f"{source} does not exist{hint}")
    elif revision:
        raise UserError(f"{source} is a folder, and only a Hub model has revisions")
    elif not storage.exists(locate(CONFIG)):
        raise UserError(f"{source} is not a model folder: it has no {CONFIG}; `wam export` and `wam import` make one")
    return ModelFolder(read_config(locate(CONFIG)), locate)


def read_config(url: str) -> ModelConfig:
    """Reads the `config.json` at `url`."""
    return validate(ModelConfig, storage.read_manifest(url, "model", VERSION), url)


def describe_model(url: str) -> dict[str, Any]:
    """Returns what `wam inspect` shows of the model at `url`."""
    config = read_model(url).config
    inputs = config.spec.inputs
    return {
        "kind": "model",
        "paradigm": config.spec.architecture.paradigm,
        "cameras": [tile.camera for tile in inputs.tiles],
        **inputs.model_dump(include={"fps", "action_dim", "state_dim"}),
        "encoders": inputs.encoders.name,
        "normalization": config.spec.scaling.mode,
        **config.model_dump(include={"parameters", "precision", "weights_hash"}),
        "origin": config.origin.kind,
        **config.origin.model_dump(include={"step", "data"}, exclude_none=True),
    }


def local_copy(url: str, scratch: str) -> str:
    """Returns a local path for the file at `url`. A remote file is first copied into the folder `scratch`."""
    if storage.is_local(url):
        return storage.absolute(url)
    copy = storage.join(scratch, url.rpartition("/")[2])
    storage.call("download", url, lambda fs, path: fs.get_file(path, copy))
    return copy
