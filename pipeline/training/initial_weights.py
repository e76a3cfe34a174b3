"""The weights that a new run starts from: random ones, Wan2.2's, or those of a model to fine-tune."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.formats.wan import HUB_FILES, PREFIX, WanWeights
from wamkit.checkpoints.tensors import Shapes, check_shapes
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.model import SIZES
from wamkit.configs.spec import Inputs, ModelSpec
from wamkit.configs.system import hub, storage
from wamkit.configs.system.hub import hub_name
from wamkit.pipeline.model.initial import ROBOT_WEIGHTS, random_weight, resize_weight
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import stored_shapes, weight_table

ReadTensor = Callable[[str], Tensor]


class InitialWeights(NamedTuple):
    """A new run's weights. They are read one at a time, so that no process holds them all."""

    read: ReadTensor  # returns one tensor by its stored name
    summary: str  # tells the user where they come from


def open_initial_weights(init: str | None, spec: ModelSpec, seed: int, offline: bool = False) -> InitialWeights:
    """Finds the weights that `model.init` names and checks that they fit, without reading any tensor.

    Args:
        init: Wan2.2 or a model folder, as a Hub name or a URL. None stands for random weights.
        spec: The model that is to be trained.
        seed: Decides the weights that start at random.
        offline: Whether weights from the Hub must already have been downloaded.

    Raises:
        UserError: The weights do not exist, or do not fit `spec`.
    """
    shapes = _shapes_of(spec)
    random = partial(random_weight, shapes=shapes, seed=seed)
    if init is None:
        parameters = sum(map(math.prod, shapes.values()))
        return InitialWeights(random, f"Starting {parameters:,} parameters from random weights.")
    url = locate_initial_weights(init, offline)
    config = storage.join(url, "config.json")
    if storage.exists(config) and "format_version" in storage.read_json(config):
        return _from_model(init, url, spec, shapes, random)
    return _from_wan(init, url, spec, shapes, random)


def locate_initial_weights(init: str, offline: bool = False) -> str:
    """Returns the folder that `model.init` names. A Hub name is downloaded first, unless `offline` is set."""
    if hub_name(init):
        return str(hub.download(init.removeprefix("hf://"), "model", [*HUB_FILES, "model*.safetensors"], offline))
    if not storage.exists(init):
        raise UserError(f"model.init={init} does not exist")
    return storage.absolute(init)


def _shapes_of(spec: ModelSpec) -> Shapes:
    return stored_shapes(weight_table(WorldActionModel.on_meta(spec)))


def _from_wan(init: str, url: str, spec: ModelSpec, shapes: Shapes, random: ReadTensor) -> InitialWeights:
    if storage.exists(storage.join(url, "run.json")):
        raise UserError(f"model.init={init} is a run; name its model folder, which `wam export` makes")
    wan = WanWeights(url)
    if spec.inputs.encoders.name == "tiny":
        raise UserError(
            f"model.init={init} needs Wan's latents, but the shards were made with the tiny encoders; "
            "prepare them with the --config that you train with"
        )
    if wan.heads != spec.architecture.heads:
        raise UserError(f"{init} has {wan.heads} heads, but model.heads={spec.architecture.heads}")
    check_shapes({name: shape for name, shape in shapes.items() if name.startswith(PREFIX)}, wan.shapes, init)

    def read(name: str) -> Tensor:
        if name.startswith(ROBOT_WEIGHTS):
            return random(name)
        if name.startswith(PREFIX):
            return wan[name]
        return resize_weight(wan[name.replace("mixtures.action.", PREFIX)], shapes[name])

    return InitialWeights(read, f"Starting from {init}, with the action expert resized from its video expert.")


def _from_model(init: str, url: str, spec: ModelSpec, shapes: Shapes, random: ReadTensor) -> InitialWeights:
    base = read_model(url)
    old = base.spec.architecture.model_dump()
    new = spec.architecture.model_dump()
    if sizes := [f"model.{key}={old[key]}" for key in SIZES if old[key] != new[key]]:
        raise UserError(f"{init} has other sizes than these settings; give {' '.join(sizes)}")
    old_inputs = base.spec.inputs
    if not old_inputs.encoders.matches(spec.inputs.encoders):
        raise UserError(
            f"{init} was trained with other encoders ({old_inputs.encoders}) than the shards ({spec.inputs.encoders})"
        )
    tensors = base.tensors()
    check_shapes(_shapes_of(base.spec), tensors.shapes, init)

    reinitialised = _reinitialised_prefixes(base.spec, spec)
    kept = {name: shape for name, shape in shapes.items() if not name.startswith(reinitialised)}
    check_shapes(kept, {name: tensors.shapes[name] for name in kept}, init)
    lines = [
        f"Fine-tuning {init}, with the statistics that data.statistics names.",
        f"  reinitialised: {format_list(name for name in shapes if name not in kept) or 'nothing'}",
        *(f"  model.{key}: {old[key]} → {new[key]}" for key in new if old[key] != new[key]),
    ]
    if _describe_cameras(old_inputs) != _describe_cameras(spec.inputs):
        lines.append(f"  input: {_describe_cameras(old_inputs)} → {_describe_cameras(spec.inputs)}")

    def read(name: str) -> Tensor:
        return tensors[name] if name in kept else random(name)

    return InitialWeights(read, "\n".join(lines))


def _reinitialised_prefixes(old: ModelSpec, new: ModelSpec) -> tuple[str, ...]:
    """Returns how the names of the weights begin that a model for `new` cannot take from one for `old`."""
    action_encoder, action_head, proprio_encoder, future_queries = ROBOT_WEIGHTS
    prefixes = []
    if old.inputs.action_dim != new.inputs.action_dim:
        prefixes += [action_encoder, action_head]
    if old.inputs.state_dim != new.inputs.state_dim:
        prefixes.append(proprio_encoder)
    if old.architecture.future != new.architecture.future or old.inputs.latent_shape != new.inputs.latent_shape:
        prefixes.append(future_queries)
    return tuple(prefixes)


def _describe_cameras(inputs: Inputs) -> str:
    tiles = format_list(f"{tile.camera} {tile.height}×{tile.width}" for tile in inputs.tiles)
    return f"{tiles} at {inputs.fps:g} fps, in windows of {inputs.describe_window()}"
