"""Times `Policy.act`, from camera images to an action chunk, with an instruction that has been seen before."""

import argparse
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.bench.encoders import vae_flops
from wamkit.pipeline.bench.measure import (
    Figures,
    Floor,
    Workload,
    add_repeats,
    add_trace,
    measure,
    rounded,
    suggest_smaller_batch,
)
from wamkit.pipeline.bench.shapes import add_batch, add_settings, random_observation, random_policy, read_settings
from wamkit.pipeline.inference.graphs import GraphRecorder
from wamkit.pipeline.inference.policy import Observation, Policy
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.runtime.counts import kv_pass_parameters, matrix_parameters, video_tokens
from wamkit.pipeline.runtime.device import choose_device

STAGE_REPEATS = 20  # A stage runs at most this often. Only the whole chunk needs a 99th percentile.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    add_settings(parser)
    add_batch(parser, 1)
    add_repeats(parser, 10)
    add_trace(parser)


@suggest_smaller_batch
def run(args: argparse.Namespace) -> Figures:
    """Returns the time of a whole chunk and of each of its stages, beside their floors."""
    settings, spec = read_settings(args)
    device = choose_device(settings.launch.device)
    dtype = DTYPES[settings.train.weights]
    policy = random_policy(settings, spec, device)
    observations = [random_observation(spec, number) for number in range(args.batch)]

    def act() -> None:
        policy.warm_up(args.batch)  # Only the first call finds anything to do.
        policy.act_batch(observations)

    figures = measure(act, device, args.repeats, args.trace)

    floor = Floor.of(device, dtype)
    floor_seconds = _floor_seconds(spec, args.batch, floor, dtype)
    floor_seconds["vae"] = Floor.of(device, policy.video.dtype).seconds(args.batch * vae_flops(spec.inputs, 1))
    stages = {}
    for name, work in _stages(policy, observations).items():
        stages[name] = {"ms": measure(work, device, min(args.repeats, STAGE_REPEATS))["ms"]}
        if name in floor_seconds:
            stages[name]["floor_ms"] = rounded(1000 * floor_seconds[name])
    return {
        "what": f"Policy.act, {settings.model.paradigm}, {settings.model.action_steps} steps",
        "batch": args.batch,
        "precision": settings.train.precision,
        "attention": settings.train.attention,
        "fast_paths": policy.executor.graphs.sizes[args.batch].fast_paths if policy.executor.graphs else [],
        **figures,
        **floor.report(sum(floor_seconds.values()), figures["ms"]["median"]),
        "stages": stages,
    }


def _floor_seconds(spec: ModelSpec, size: int, floor: Floor, dtype: torch.dtype) -> dict[str, float]:
    """Returns each expert's least time. A pass must multiply tokens by weights and read those; the slower counts."""
    architecture = spec.architecture
    model = WorldActionModel.on_meta(spec)
    frame_tokens = video_tokens(spec) // spec.inputs.latent_frames
    tokens = frame_tokens * (spec.inputs.latent_frames if architecture.row.sees_future else 1)
    full_pass = matrix_parameters(model.video.blocks)
    last_pass = kv_pass_parameters(spec)

    def one_pass(parameters: int, token_count: int) -> float:
        return floor.seconds(2 * parameters * token_count * size, parameters * dtype.itemsize)

    return {
        # The current frame's tokens come out the same in every pass, so only one needs them.
        "video": (architecture.row.video_steps - 1) * one_pass(full_pass, tokens - frame_tokens)
        + one_pass(last_pass, tokens),
        "action": architecture.action_steps * one_pass(matrix_parameters(model.action.blocks), spec.inputs.horizon),
    }


def _stages(policy: Policy, observations: list[Observation]) -> dict[str, Workload]:
    """Returns each stage of a chunk by itself, on the inputs that it meets there, in a CUDA graph if the chunk is."""
    executor = policy.executor
    requests = [policy.prepare(observation) for observation in observations]
    frames = torch.stack([request.image for request in requests])[:, :, None].to(policy.device)
    calls: dict[str, list[Workload]] = {"vae": [partial(policy.video.encode, frames)], "video": [], "action": []}

    def record_call(stage: str, expert: nn.Module, args: Any, kwargs: Any) -> None:
        calls[stage].append(partial(expert, *args, **kwargs))

    def repeat(stage: str) -> Tensor:
        with torch.inference_mode(policy.device.type == "cpu"), torch.no_grad():
            for call in calls[stage]:
                call()
        return frames  # A graph must have a result.

    with ExitStack() as stack:
        stack.callback(setattr, executor, "graphs", executor.graphs)
        executor.graphs = None  # A graph's replay would call no hook.
        for stage in ("video", "action"):
            expert = policy.model.get_submodule(stage)
            stack.enter_context(expert.register_forward_pre_hook(partial(record_call, stage), with_kwargs=True))
        policy.run(requests)
    stages: dict[str, Workload] = {"inputs": lambda: [policy.prepare(observation) for observation in observations]}
    for stage in calls:
        work = partial(repeat, stage)
        is_in_graph = executor.graphs and (stage != "vae" or executor.sampler.video)
        stages[stage] = GraphRecorder(policy.device).capture(work) if is_in_graph else work
    return stages
