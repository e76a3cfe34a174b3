"""The weights that a new run starts from: random, Wan2.2, or a model to fine-tune."""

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


class InitialWeights(NamedTuple):
    read: Callable[[str], Tensor]  # one tensor by its stored name, so that nobody holds them all
    summary: str


def open_initial_weights(init: str | None, spec: ModelSpec, seed: int, offline: bool = False) -> InitialWeights:
    """Downloads what is needed, and checks that it fits, but reads no tensor."""
    shapes = stored_shapes(weight_table(WorldActionModel.on_meta(spec)))
    random = partial(random_weight, shapes=shapes, seed=seed)
    if init is None:
        return InitialWeights(
            random, f"Starting {sum(map(math.prod, shapes.values())):,} parameters from random weights."
        )
    url = locate_initial_weights(init, offline)
    config = storage.join(url, "config.json")
    is_ours = storage.exists(config) and "format_version" in storage.read_json(config)
    return (_from_model if is_ours else _from_wan)(init, url, spec, shapes, random)


def locate_initial_weights(init: str, offline: bool = False) -> str:
    if hub_name(init):
        return str(hub.download(init.removeprefix("hf://"), "model", [*HUB_FILES, "model*.safetensors"], offline))
    if not storage.exists(init):
        raise UserError(f"model.init={init} does not exist")
    return storage.absolute(init)


def _from_wan(init: str, url: str, spec: ModelSpec, shapes: Shapes, random: Callable[[str], Tensor]) -> InitialWeights:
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


def _from_model(
    init: str, url: str, spec: ModelSpec, shapes: Shapes, random: Callable[[str], Tensor]
) -> InitialWeights:
    base = read_model(url)
    old, new = base.spec.architecture.model_dump(), spec.architecture.model_dump()
    if sizes := [f"model.{key}={old[key]}" for key in SIZES if old[key] != new[key]]:
        raise UserError(f"{init} has other sizes than these settings; give {' '.join(sizes)}")
    was, now = base.spec.inputs, spec.inputs
    if not was.encoders.matches(now.encoders):
        raise UserError(f"{init} was trained with other encoders ({was.encoders}) than the shards ({now.encoders})")
    tensors = base.tensors()
    check_shapes(stored_shapes(weight_table(WorldActionModel.on_meta(base.spec))), tensors.shapes, init)

    action_encoder, head, proprio, queries = ROBOT_WEIGHTS
    fresh = (action_encoder, head) * (was.action_dim != now.action_dim) + (proprio,) * (was.state_dim != now.state_dim)
    fresh += (queries,) * (old["future"] != new["future"] or was.latent_size != now.latent_size)
    kept = {name: shape for name, shape in shapes.items() if not name.startswith(fresh)}
    check_shapes(kept, {name: tensors.shapes[name] for name in kept}, init)
    lines = [
        f"Fine-tuning {init}, with the statistics that data.statistics names.",
        f"  reinitialised: {format_list(name for name in shapes if name not in kept) or 'nothing'}",
        *(f"  model.{key}: {old[key]} → {new[key]}" for key in new if old[key] != new[key]),
        *([f"  input: {_sight(was)} → {_sight(now)}"] if _sight(was) != _sight(now) else []),
    ]
    return InitialWeights(lambda name: tensors[name] if name in kept else random(name), "\n".join(lines))


def _sight(inputs: Inputs) -> str:
    return f"{format_list(f'{tile.camera} {tile.height}×{tile.width}' for tile in inputs.tiles)} at {inputs.fps:g} fps"
