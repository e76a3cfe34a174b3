"""Times the training step of one of eight ZeRO ranks: forward, backward, and AdamW on an eighth of the weights."""

import argparse
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor, nn

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.spec import ModelSpec
from wamkit.configs.train import TrainSettings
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
from wamkit.pipeline.bench.shapes import (
    add_batch,
    add_settings,
    random_training_model,
    read_settings,
    refuse_settings,
    training_batch,
)
from wamkit.pipeline.model.batch import to_device
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.runtime.counts import training_flops
from wamkit.pipeline.runtime.device import choose_device

RANKS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    add_settings(parser)
    add_batch(parser)
    add_repeats(parser, 10)
    add_trace(parser)


@suggest_smaller_batch
def run(args: argparse.Namespace) -> Figures:
    """Returns the time of a step, the samples a second, and the model FLOPs utilisation."""
    settings, spec = read_settings(args)
    refuse_settings(args, ("parallel.",), "this step runs without DeepSpeed; time layouts with `wam train`")
    train = settings.train
    device = choose_device(settings.launch.device)
    size = training_batch(args.batch, train)
    model = random_training_model(settings, spec, device)
    step = single_rank_step(model, synthetic_loss(model, spec, size, train.action_draws), train)
    figures = measure(step, device, args.repeats, args.trace)
    floor = Floor.of(device, DTYPES[train.weights])
    median = figures["ms"]["median"]
    figures |= floor.report(
        floor.seconds(size * training_flops(spec, train.action_draws, settings.model.freeze_video)), median
    )
    return {
        "what": "training step, one device, communication excluded",
        "batch": size,
        "precision": train.precision,
        "attention": train.attention,
        "action_draws": train.action_draws,
        "samples_per_s": rounded(1000 * size / median),
        "mfu": figures["share_of_floor"],
    } | figures


def synthetic_loss(model: nn.Module, spec: ModelSpec, size: int, draws: int = 1) -> Callable[[], Tensor]:
    """Returns a function that computes the loss of `model` on one fixed, random batch of `size` samples."""
    device = next(model.parameters()).device
    loss = FlowLoss(spec.architecture)
    loss.setup(spec, device)
    batch, noise = synthetic_batch(spec, size, draws=draws)
    batch = to_device(batch, device)
    noise = to_device(noise, device)
    return lambda: loss(model, batch, noise)["total"].mean()


def _count_first_rank_tensors(sizes: list[int]) -> int:
    """Returns how many of the tensors, which have these `sizes`, begin in the first rank's share."""
    return sum(start < sum(sizes) / RANKS for start in accumulate(sizes[:-1], initial=0))


def single_rank_step(model: nn.Module, loss: Callable[[], Tensor], train: TrainSettings) -> Workload:
    """Returns a function that takes one step on `loss`, and updates only the first rank's share of `model`."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    shard = trained[: _count_first_rank_tensors([weight.numel() for weight in trained])]
    masters = [weight.detach().to(torch.float32, copy=True) for weight in shard]
    adam = torch.optim.AdamW(masters, train.lr, fused=True)

    def step() -> None:
        loss().backward()
        for master, weight in zip(masters, shard, strict=True):
            assert weight.grad is not None
            master.grad = weight.grad.float()
        model.zero_grad()
        torch.nn.utils.clip_grad_norm_(masters, train.clip)
        adam.step()
        adam.zero_grad()
        for weight, master in zip(shard, masters, strict=True):
            weight.data.copy_(master)

    return step
