"""Estimates what a run will need in memory, traffic, storage and time, from the model's shapes and with no GPU."""

import math
from typing import Any

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.gpus import Hardware
from wamkit.configs.settings import Settings
from wamkit.configs.spec import LATENT_CHANNELS, Encoders, Inputs, ModelSpec
from wamkit.data_prep.encoders import TINY
from wamkit.data_prep.encoders.tiny import TEXT_DIM
from wamkit.data_prep.encoders.weights import UMT5_WIDTH
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS
from wamkit.pipeline.runtime.counts import run_flops
from wamkit.pipeline.runtime.duration import Durations
from wamkit.pipeline.runtime.footprint import STATE_BYTES, Footprint
from wamkit.pipeline.training.checks import check_controls
from wamkit.pipeline.training.schedule import count_steps, plan_batches

USABLE_SHARE = 0.9  # The rest of a GPU's memory goes to CUDA itself and to fragments.
TAR_BYTES = 2400  # A shard spends this much on each window's headers, padding and label.


def assumed_inputs(settings: Settings) -> Inputs:
    """Returns the inputs to assume without data: the preset's cameras or else one, and LIBERO's action and state."""
    prepare = settings.prepare
    return Inputs(
        tiles=prepare.tiles_for(["camera"]),
        fps=20,
        encoders=Encoders(name=prepare.encoders),
        prompt=prepare.prompt,
        text_len=prepare.text_len,
        text_dim=TEXT_DIM if prepare.encoders == TINY else UMT5_WIDTH,
        action_dim=7,
        state_dim=8,
    ).model_copy(update=prepare.window)


def estimate(settings: Settings, world: int, gpu_gb: float = 80, hardware: Hardware | None = None) -> dict[str, Any]:
    """Returns the figures that `wam plan` prints.

    Args:
        settings: The run's settings. Without `data.shards`, the inputs are those of `assumed_inputs`.
        world: The number of processes.
        gpu_gb: The memory of each GPU.
        hardware: If it is given, the figures include those of `Durations.report`.

    Raises:
        UserError: The layout cannot work on `world` processes, or the settings do not suit the shards.
    """
    batching = plan_batches(settings, world)
    architecture = settings.model.architecture
    dataset = TrainingData(settings.data, settings.run.seed) if settings.data.shards else None
    spec = (
        dataset.spec(architecture, measure=False)
        if dataset
        else ModelSpec.unscaled(architecture, assumed_inputs(settings))
    )
    if dataset:
        check_controls(settings, dataset)
    footprint = Footprint(spec, settings, world)
    memory, offloaded = footprint.memory(settings)
    weight_bytes = DTYPES[settings.train.weights].itemsize
    checkpoint = STATE_BYTES * footprint.trained_parameters
    frozen = weight_bytes * (footprint.parameters - footprint.trained_parameters)
    if settings.distills:  # Each checkpoint also holds the moving average, and the teacher is stored once.
        checkpoint += 4 * footprint.trained_parameters
        frozen += weight_bytes * footprint.trained_parameters
    steps = count_steps(settings.train, dataset.epoch_size) if dataset else settings.train.steps
    milestones = _milestone_bytes(settings, steps, footprint.trained_parameters)
    flops = run_flops(spec, settings)
    stored = {
        **_shard_bytes(spec.inputs, dataset),
        "checkpoint": checkpoint,
        **milestones,
        # A new checkpoint is whole before the oldest goes. Frozen weights are stored once.
        "run_at_most": checkpoint * (settings.checkpoint.keep + 1) + frozen + milestones.get("milestones", 0),
        "model": weight_bytes * footprint.parameters,
    }
    usable = USABLE_SHARE * gpu_gb * 1e9
    times = Durations(footprint, flops, hardware, usable).report(settings, world, steps) if hardware else {}
    return {
        "parameters": footprint.parameters,
        "trained_parameters": footprint.trained_parameters,
        "processes": world,
        "micro_batch": batching.micro_batch,
        "accumulation": batching.accumulation,
        "steps": steps,
        "tflop_per_sample": round(flops / 1e12, 4),
        "memory_gb": _in_gb(memory | {"total": sum(memory.values())}),
        "host_memory_gb": _in_gb({"saving": checkpoint / world, "offload": offloaded}),
        "sent_gb_per_step": _in_gb(footprint.traffic(settings)),
        "storage_gb": _in_gb(stored),
        "gpu_gb": gpu_gb,
        "changes_to_fit": footprint.changes_to_fit(settings, usable),
        **times,
    }


def _milestone_bytes(settings: Settings, steps: int | None, trained_parameters: int) -> dict[str, float]:
    """Returns the size of all milestones, or of one if the number of `steps` is not known."""
    every = settings.checkpoint.milestone_every
    if not every:
        return {}
    each = 4 * trained_parameters
    return {"milestones": each * (steps // every)} if steps else {"each_milestone": each}


def _shard_bytes(inputs: Inputs, dataset: TrainingData | None) -> dict[str, float]:
    if dataset is None:
        return {"shards_per_million_windows": 1e6 * _window_bytes(inputs)}
    text = 2 * min(PROMPT_TOKENS, inputs.text_len) * inputs.text_dim
    stored = [(shards.manifest.inputs, source) for shards in dataset.sets for source in shards.manifest.sources]
    return {"shards": sum(source.windows * _window_bytes(own) + source.instructions * text for own, source in stored)}


def _window_bytes(inputs: Inputs) -> int:
    latents = 2 * LATENT_CHANNELS * inputs.latent_frames * math.prod(inputs.latent_size)
    return latents + 4 * (inputs.horizon * inputs.action_dim + inputs.state_dim) + TAR_BYTES


def _in_gb(sizes: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{size / 1e9:.3g}") for name, size in sizes.items()}
