"""A model folder: `config.json`, which is its manifest, the weights in safetensors files, and a model card.

A run's checkpoint can be opened as the model folder that its export would be.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from wamkit.checkpoints.origin import Origin, origin_of
from wamkit.checkpoints.store import MANIFEST, RUN, Checkpoint, find_checkpoint
from wamkit.checkpoints.tensors import TensorFiles, shapes_of
from wamkit.checkpoints.views import as_exported, of_one_robot
from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.load import validate
from wamkit.configs.model import Architecture
from wamkit.configs.spec import Inputs, ModelSpec, Scaling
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


class ModelConfig(Frozen):
    """The content of a model folder's `config.json`."""

    spec: ModelSpec
    origin: Origin
    precision: Precision
    parameters: int
    weights_hash: str  # SHA-256 of the tensors' names and bytes, whatever files they are in
    files: list[Annotated[str, Field(pattern=r"^model[\w.-]*\.safetensors$")]]

    def acting_spec(self, video_steps: int | None, action_steps: int | None = None) -> ModelSpec:
        """Returns the spec, changed to take those numbers of video passes and of steps for each chunk, if given."""
        stored = self.spec.architecture
        steps = {"video_steps": video_steps, "action_steps": action_steps}
        values = stored.model_dump() | {key: value for key, value in steps.items() if value is not None}
        changed = validate(Architecture, values)
        # A `video_steps` that the model would take anyway must not give it another id.
        without = changed.model_copy(update={"video_steps": stored.video_steps})
        return self.spec.model_copy(update={"architecture": without if without.row == changed.row else changed})

    def identity(
        self,
        precision: ActingPrecision | None,
        clip: bool,
        video_steps: int | None = None,
        action_steps: int | None = None,
    ) -> dict[str, str]:
        """Returns the `weights_hash` and `model_id` that results record, for the model as loaded with these options.

        The same weights act differently with other shifts, statistics or precision, so the id covers all of those.
        """
        spec = self.acting_spec(video_steps, action_steps).model_dump(exclude_defaults=True)
        acting = [self.weights_hash, spec, precision or self.precision, clip]
        robot = {"robot": self.origin.robot} if self.origin.robot else {}
        digest = hashlib.sha256(json.dumps([*acting, *robot.values()], sort_keys=True).encode()).hexdigest()
        return robot | {"weights_hash": self.weights_hash, "model_id": f"wam-{digest[:12]}"}

    def has_weights(self, weights_hash: str) -> bool:
        """Returns whether `weights_hash` is this model's, or that of the checkpoint which it was exported from."""
        return weights_hash == self.weights_hash or self.files[0].startswith(f"model-{weights_hash[:8]}-")


class ModelFolder(NamedTuple):
    """A model on disk, at a URL or on the Hub, as `read_model` opens it."""

    url: str  # For a run this is one checkpoint's folder, so it names the same weights when the run goes on.
    config: ModelConfig
    locate: Callable[[str], str]  # Returns a file's URL, after downloading it if the model is on the Hub.
    open_stored: Callable[[], Mapping[str, Tensor]]  # Opens the weights as stored, which for a checkpoint is float32.
    checkpoint: Checkpoint | None = None

    @property
    def spec(self) -> ModelSpec:
        """All that acting needs besides the weights."""
        return self.config.spec

    def tensors(self) -> Mapping[str, Tensor]:
        """Opens the weights, in the precision of `config`. A Hub model's are downloaded now."""
        stored = self.open_stored()
        return as_exported(stored, DTYPES[self.config.precision]) if self.checkpoint else stored

    def for_robot(self, name: str | None) -> "ModelFolder":
        """Returns the ordinary model of the robot `name`, in its own sizes and units. With None, returns the whole.

        Its config keeps the whole's `weights_hash`, `parameters` and `files`, since nothing is read or written.

        Raises:
            UserError: The model has no such robot.
        """
        if name is None or name == self.config.origin.robot:
            return self
        names = [robot.name for robot in self.spec.robots]
        if not names:
            raise UserError(f"{self.url} is not a model of several robots; leave out robot={name} (--robot)")
        if name not in names:
            raise UserError(f"{self.url} has no robot named {name!r}; {suggest(name, names)}")
        index = names.index(name)
        spec = self.spec.of_robot(index)
        origin = self.config.origin.model_copy(update={"robot": name})
        return self._replace(
            config=self.config.model_copy(update={"spec": spec, "origin": origin}),
            open_stored=lambda: of_one_robot(self.open_stored(), index, spec.inputs),
        )

    def for_acting(self, robot: str | None) -> "ModelFolder":
        """Returns `for_robot(robot)`, or raises a UserError unless that is one robot's model, with actions."""
        if not self.spec.inputs.action_dim:
            raise UserError(
                f"{self.url} was trained on video alone, and gives no actions; "
                f"first train it on demos, with model.init={self.url}"
            )
        if robot is None and self.spec.robots:
            names = format_list((each.name for each in self.spec.robots), 20)
            raise UserError(f"{self.url} is a model of several robots; give robot=NAME (--robot NAME), one of {names}")
        return self.for_robot(robot)


def read_model(source: str | os.PathLike[str], revision: str | None = None) -> ModelFolder:
    """Opens a model, and reads no weights yet.

    Args:
        source: A model folder, URL or Hub name; or a checkpoint; or a run, which stands for its last checkpoint.
        revision: A branch, tag or commit of a Hub model.

    Raises:
        UserError: There is no model there.
    """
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
        if not is_run(source):
            raise UserError(f"{source} is not a model folder, a run or a checkpoint: it has no {CONFIG} and no {RUN}")
        return checkpoint_model(find_checkpoint(source))
    config = read_config(locate(CONFIG))
    return ModelFolder(source, config, locate, lambda: TensorFiles([locate(name) for name in config.files]))


def is_run(url: str) -> bool:
    """Returns whether `url` looks like the folder of a run, or of one of its checkpoints."""
    return any(storage.exists(storage.join(url, name)) for name in (RUN, MANIFEST, "checkpoints"))


def checkpoint_model(checkpoint: Checkpoint) -> ModelFolder:
    """Opens `checkpoint` as the model that its export would be.

    Only its `weights_hash` differs from the export's, which could be had only by reading every weight.
    """
    run = checkpoint.manifest.run
    weights = checkpoint.model_weights()
    origin = origin_of(checkpoint)
    precision: Precision = "fp32" if run.settings.get("train", {}).get("precision") == "fp32" else "bf16"
    config = ModelConfig(
        spec=run.spec,
        origin=origin,
        precision=precision,
        parameters=sum(map(math.prod, shapes_of(weights).values())),
        weights_hash=origin.fingerprint(precision, weights),
        files=[],
    )
    return ModelFolder(checkpoint.url, config, partial(storage.join, checkpoint.url), lambda: weights, checkpoint)


def read_config(url: str) -> ModelConfig:
    """Reads the `config.json` at `url`."""
    return validate(ModelConfig, storage.read_manifest(url, "model", VERSION), url)


def describe_model(url: str) -> dict[str, Any]:
    """Returns what `wam inspect` shows of the model at `url`."""
    config = read_model(url).config
    spec = config.spec
    robots = {robot.name: _describe_robot(robot.inputs, robot.scaling) for robot in spec.robots}
    return {
        "kind": "model",
        "paradigm": spec.architecture.paradigm,
        **({"robots": robots} if robots else _describe_robot(spec.inputs, spec.scaling)),
        **spec.inputs.window,
        **spec.architecture.model_dump(include={"max_delay"}),
        "encoders": spec.inputs.encoders.name,
        **config.model_dump(include={"parameters", "precision", "weights_hash"}),
        "origin": config.origin.kind,
        **config.origin.model_dump(include={"robot", "step", "data"}, exclude_none=True),
        **({"teacher": config.origin.teacher.model_id} if config.origin.teacher else {}),
    }


def _describe_robot(inputs: Inputs, scaling: Scaling) -> dict[str, Any]:
    facts = {
        "cameras": [tile.camera for tile in inputs.tiles],
        **inputs.model_dump(include={"fps", "action_dim", "state_dim"}),
        **({"normalization": scaling.mode} if inputs.action_dim else {"video_only": True}),
    }
    if scaling.relative:
        facts["relative_actions"] = list(scaling.relative.action_values)
    return facts


def local_copy(url: str, scratch: str) -> str:
    """Returns a local path for the file at `url`. A remote file is first copied into the folder `scratch`."""
    if storage.is_local(url):
        return storage.absolute(url)
    copy = storage.join(scratch, url.rpartition("/")[2])
    storage.call("download", url, lambda fs, path: fs.get_file(path, copy))
    return copy
