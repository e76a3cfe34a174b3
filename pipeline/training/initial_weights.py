"""The weights that a new run starts from: random ones, Wan2.2's, or those of a model to fine-tune."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from wamkit.checkpoints.folder import CONFIG, ModelFolder, is_run, read_model
from wamkit.checkpoints.formats.wan import HUB_FILES, PREFIX, WanWeights
from wamkit.checkpoints.tensors import Shapes, check_shapes, shapes_of
from wamkit.checkpoints.views import WeightsView
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.model import SIZES
from wamkit.configs.spec import Inputs, ModelSpec
from wamkit.configs.system import hub, storage
from wamkit.configs.system.hub import hub_name
from wamkit.pipeline.model.initial import random_weight, resize_weight
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import stored_shapes, weight_table
from wamkit.pipeline.training.known_robots import END_LAYERS, KnownRobots

ACTION_PREFIX = "mixtures.action."
QUERIES = "future_queries.weight"


class InitialWeights(NamedTuple):
    """A new run's weights. They are read one at a time, so that no process holds them all."""

    read: Callable[[str], Tensor]  # returns one tensor by its stored name
    summary: str  # tells the user where they come from
    robots: KnownRobots  # which robots the weights have met
    checkpoint_url: str | None = None  # if they are a run's, the one checkpoint that they come from


def open_initial_weights(
    init: str | None, spec: ModelSpec, seed: int, offline: bool = False, robot: str | None = None
) -> InitialWeights:
    """Finds the weights that `model.init` names and checks that they fit, without reading any tensor.

    Args:
        init: Wan2.2, a model folder, a run or a checkpoint, as a Hub name or a URL. None stands for random weights.
        spec: The model that is to be trained.
        seed: Decides the weights that start at random.
        offline: Whether weights from the Hub must already have been downloaded.
        robot: The name of the robot, if `spec` has only one.

    Raises:
        UserError: The weights do not exist, or do not fit `spec`.
    """
    shapes = _shapes_of(spec)
    if init is None:
        summary = f"Starting {sum(map(math.prod, shapes.values())):,} parameters from random weights."
        return _assemble({}, shapes, seed, KnownRobots(None, spec), summary)
    url = locate_initial_weights(init, offline)
    config = storage.join(url, CONFIG)
    is_ours = "format_version" in storage.read_json(config) if storage.exists(config) else is_run(url)
    if is_ours:
        base = read_model(url)
        return _from_model(init, base, spec, shapes, seed, KnownRobots(base.spec, spec, robot))
    return _from_wan(init, url, spec, shapes, seed)


def locate_initial_weights(init: str, offline: bool = False) -> str:
    """Returns the folder that `model.init` names. A Hub name is downloaded first, unless `offline` is set."""
    if hub_name(init):
        return str(hub.download(init.removeprefix("hf://"), "model", [*HUB_FILES, "model*.safetensors"], offline))
    if not storage.exists(init):
        raise UserError(f"model.init={init} does not exist")
    return storage.absolute(init)


def _shapes_of(spec: ModelSpec) -> Shapes:
    return stored_shapes(weight_table(WorldActionModel.on_meta(spec)))


def _assemble(
    stored: Mapping[str, Tensor], shapes: Shapes, seed: int, robots: KnownRobots, summary: str, queries: bool = False
) -> InitialWeights:
    """Returns weights of those `shapes` that take what they can from `stored`. With `queries`, those fit too."""
    random = partial(random_weight, seed=seed)
    read_end_layer = robots.end_layer_reader(stored, shapes, random)

    def read(name: str) -> Tensor:
        if name.startswith(END_LAYERS):
            return read_end_layer(name)
        if not stored or (name == QUERIES and not queries):
            return random(name, shapes)
        if name in stored:
            return stored[name]
        return resize_weight(stored[name.replace(ACTION_PREFIX, PREFIX)], shapes[name])

    return InitialWeights(read, summary, robots)


def _from_wan(init: str, url: str, spec: ModelSpec, shapes: Shapes, seed: int) -> InitialWeights:
    wan = WanWeights(url)
    if spec.inputs.encoders.name == "tiny":
        raise UserError(
            f"model.init={init} needs Wan's latents, but the shards were made with the tiny encoders; "
            "prepare them with the --config that you train with"
        )
    if wan.heads != spec.architecture.heads:
        raise UserError(f"{init} has {wan.heads} heads, but model.heads={spec.architecture.heads}")
    check_shapes({name: shape for name, shape in shapes.items() if name.startswith(PREFIX)}, wan.shapes, init)
    resized = ", with the action expert resized from its video expert" if spec.inputs.action_dim else ""
    stored = WeightsView({}, wan.shapes, wan.__getitem__)
    return _assemble(stored, shapes, seed, KnownRobots(None, spec), f"Starting from {init}{resized}.")


def _from_model(
    init: str, base: ModelFolder, spec: ModelSpec, shapes: Shapes, seed: int, robots: KnownRobots
) -> InitialWeights:
    _require_same_model(init, base.spec, spec)
    stored = base.open_stored()  # A checkpoint gives its float32 masters.
    old_shapes = shapes_of(stored)
    check_shapes(_shapes_of(base.spec), old_shapes, init)
    queries = old_shapes.get(QUERIES) == shapes.get(QUERIES)
    fresh = [name for name in shapes if robots.is_fresh(name) or (name == QUERIES and not queries)]
    shared = [name for name in shapes if name in old_shapes and not name.startswith((*END_LAYERS, QUERIES))]
    check_shapes({name: shapes[name] for name in shared}, {name: old_shapes[name] for name in shared}, init)

    heading = f"Fine-tuning {init}, with the statistics that data.statistics names."
    if base.checkpoint:
        manifest = base.checkpoint.manifest
        heading = f"Fine-tuning {init}, from its step {manifest.progress.step:,} of {manifest.run.steps:,}."
    lines = [heading, *robots.describe(), f"  reinitialised: {format_list(fresh) or 'nothing'}"]
    summary = "\n".join([*lines, *_describe_changes(base.spec, spec)])
    initial = _assemble(stored, shapes, seed, robots, summary, queries)
    return initial._replace(checkpoint_url=base.checkpoint.url if base.checkpoint else None)


def _require_same_model(init: str, old: ModelSpec, new: ModelSpec) -> None:
    # Without an action expert on both sides, its sizes are free.
    has_actions = old.inputs.action_dim and new.inputs.action_dim
    old_sizes = {key: getattr(old.architecture, key) for key in SIZES if has_actions or not key.startswith("action")}
    if sizes := [f"model.{key}={size}" for key, size in old_sizes.items() if size != getattr(new.architecture, key)]:
        raise UserError(f"{init} has other sizes than these settings; give {' '.join(sizes)}")
    if not old.inputs.encoders.matches(new.inputs.encoders):
        raise UserError(
            f"{init} was trained with other encoders ({old.inputs.encoders}) than the shards ({new.inputs.encoders})"
        )


def _describe_changes(old: ModelSpec, new: ModelSpec) -> list[str]:
    lines = []
    if new.inputs.action_dim and not old.inputs.action_dim:
        lines.append("  it has seen only video, so the action expert is resized from its video expert")
    if old.inputs.action_dim and not new.inputs.action_dim:
        lines.append("  this run has only video, so the action expert is left out")
    before = dict(old.architecture)
    now = dict(new.architecture)
    lines += [f"  model.{key}: {before[key]} → {now[key]}" for key in now if before[key] != now[key]]
    if not (old.robots or new.robots) and _describe_cameras(old.inputs) != _describe_cameras(new.inputs):
        lines.append(f"  input: {_describe_cameras(old.inputs)} → {_describe_cameras(new.inputs)}")
    if old.robots and old.inputs.latent_size != new.inputs.latent_size:
        lines.append(f"  rows and columns of latents: {old.inputs.latent_size} → {new.inputs.latent_size}")
    if old.inputs.describe_window() != new.inputs.describe_window():
        lines.append(f"  window: {old.inputs.describe_window()} → {new.inputs.describe_window()}")
    return lines


def _describe_cameras(inputs: Inputs) -> str:
    tiles = format_list(f"{tile.camera} {tile.height}×{tile.width}" for tile in inputs.tiles)
    return f"{tiles} at {inputs.fps:g} fps"
