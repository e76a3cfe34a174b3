"""`Policy.act`, from camera images to an action chunk, with an instruction that has been seen before."""

import argparse
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.spec import HORIZON, LATENT_FRAMES, ModelSpec
from wamkit.pipeline.bench.encoders import vae_flops
from wamkit.pipeline.bench.measure import Figures, Floor, Work, add_repeats, add_trace, fitting, measure, rounded
from wamkit.pipeline.bench.shapes import add_batch, add_settings, random_observation, random_policy, read_settings
from wamkit.pipeline.inference.graphs import GraphRecorder
from wamkit.pipeline.inference.policy import Observation, Policy
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.runtime.counts import kv_pass_parameters, matrix_parameters, video_tokens
from wamkit.pipeline.runtime.device import choose_device

STAGE_REPEATS = 20  # at most; only the whole chunk needs enough runs for a 99th percentile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_batch(parser, 1)
    add_repeats(parser, 10)
    add_trace(parser)


@fitting
def run(args: argparse.Namespace) -> Figures:
    settings, spec = read_settings(args)
    device, dtype = choose_device(settings.launch.device), DTYPES[settings.train.weights]
    policy = random_policy(settings, spec, device)
    observations = [random_observation(spec, number) for number in range(args.batch)]

    def act() -> None:
        policy.warm_up(args.batch)  # Only the first call finds anything to do.
        policy.act_batch(observations)

    figures = measure(act, device, args.repeats, args.trace)

    floor = Floor.of(device, dtype)
    least = _least_seconds(spec, args.batch, floor, dtype)
    least["vae"] = Floor.of(device, policy.video.dtype).seconds(args.batch * vae_flops(spec.inputs, 1))
    stages = {}
    for name, work in _stages(policy, observations).items():
        ms = measure(work, device, min(args.repeats, STAGE_REPEATS))["ms"]
        stages[name] = {"ms": ms} | ({"floor_ms": rounded(1000 * least[name])} if name in least else {})
    return {
        "what": f"Policy.act, {settings.model.paradigm}, {settings.model.action_steps} steps",
        "batch": args.batch,
        "precision": settings.train.precision,
        "attention": settings.train.attention,
        **figures,
        **floor.report(sum(least.values()), figures["ms"]["median"]),
        "stages": stages,
    }


def _least_seconds(spec: ModelSpec, size: int, floor: Floor, dtype: torch.dtype) -> dict[str, float]:
    """A pass multiplies each token by its weights, and reads them once: whichever takes longer."""
    a, model = spec.architecture, WorldActionModel.on_meta(spec)
    frame = video_tokens(spec) // LATENT_FRAMES
    tokens = frame * (LATENT_FRAMES if a.row.sees_future else 1)
    whole, last = matrix_parameters(model.video.blocks), kv_pass_parameters(spec)

    def one_pass(values: int, count: int) -> float:
        return floor.seconds(2 * values * count * size, values * dtype.itemsize)

    return {
        # The current frame's tokens come out the same in every pass, so only one needs them.
        "video": (a.row.video_steps - 1) * one_pass(whole, tokens - frame) + one_pass(last, tokens),
        "action": a.action_steps * one_pass(matrix_parameters(model.action.blocks), HORIZON),
    }


def _stages(policy: Policy, observations: list[Observation]) -> dict[str, Work]:
    """Each stage of a chunk by itself, on the inputs that it meets there, and in a CUDA graph if the chunk is."""
    requests = [policy.prepare(observation) for observation in observations]
    frames = torch.stack([request.image for request in requests])[:, :, None].to(policy.device)
    calls: dict[str, list[Work]] = {"vae": [partial(policy.video.encode, frames)], "video": [], "action": []}

    def note(stage: str, expert: nn.Module, args: Any, kwargs: Any) -> None:
        calls[stage].append(partial(expert, *args, **kwargs))

    def repeat(stage: str) -> Tensor:
        with torch.inference_mode(policy.device.type == "cpu"), torch.no_grad():
            for call in calls[stage]:
                call()
        return frames  # A graph must have a result.

    with ExitStack() as stack:
        stack.enter_context(patch.object(policy.executor, "graphs", None))  # A replay would call no hook.
        for stage in ("video", "action"):
            expert = policy.model.get_submodule(stage)
            stack.enter_context(expert.register_forward_pre_hook(partial(note, stage), with_kwargs=True))
        policy.run(requests)
    stages: dict[str, Work] = {"inputs": lambda: [policy.prepare(observation) for observation in observations]}
    for stage in calls:
        is_graphed = policy.executor.graphs and (stage != "vae" or policy.executor.sampler.video)
        stages[stage] = (
            GraphRecorder(policy.device).capture(partial(repeat, stage)) if is_graphed else partial(repeat, stage)
        )
    return stages
