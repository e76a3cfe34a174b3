"""How a run is cut into steps and micro-batches, and each step's learning rate."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings
from wamkit.configs.train import TrainSettings


class Batching(NamedTuple):
    """How a step's samples are shared out. The product of the three fields is the global batch."""

    data_ranks: int  # ranks that take different samples
    micro_batch: int  # samples in one forward pass
    accumulation: int  # forward passes of each rank in a step


def plan_batches(settings: Settings, world: int) -> Batching:
    """Returns how `world` processes share a step. Raises a UserError if the layout cannot work on that many."""
    train = settings.train
    tensor_size = settings.parallel.tensor
    if world % tensor_size:
        raise UserError(f"parallel.tensor={tensor_size} does not divide the {world} processes (launch.processes)")
    data_ranks = world // tensor_size
    share, remainder = divmod(train.global_batch, data_ranks)
    if remainder:
        raise UserError(
            f"train.global_batch={train.global_batch} cannot be shared evenly by {data_ranks} data-parallel ranks; "
            f"use a multiple of {data_ranks}, or another number of processes"
        )
    largest = min(share, train.micro_batch or train.max_micro_batch)
    divisors = [size for size in range(largest, 0, -1) if share % size == 0]
    micro_batch = divisors[0]
    if train.micro_batch not in (None, micro_batch):
        raise UserError(
            f"train.micro_batch={train.micro_batch} does not divide the {share} samples that each rank takes of "
            f"train.global_batch={train.global_batch}; use {format_list(divisors)}"
        )
    return Batching(data_ranks, micro_batch, share // micro_batch)


def zero_stage(settings: Settings, batching: Batching) -> int:
    """Returns the ZeRO stage to run. It is `parallel.zero`, except that a single float32 process skips ZeRO 1.

    There, ZeRO 1 has nothing to share out, and its copies would take a fifth of a small model's step.
    """
    parallel = settings.parallel
    is_alone = batching.data_ranks == parallel.tensor == 1
    needs_masters = parallel.offload or settings.train.weights != "fp32"
    return 0 if parallel.zero == 1 and is_alone and not needs_masters else parallel.zero


def uses_flat_weights(settings: Settings) -> bool:
    """Returns whether the run's ZeRO 2 is that of `FlatEngine`, and not DeepSpeed's own stage 2.

    Offloading stage 3 would sum every micro-batch's gradient through the host, and distilling averages whole weights.
    """
    return settings.parallel.zero == 2 and not settings.parallel.offload and not settings.distills


def count_steps(train: TrainSettings, epoch_size: int) -> int:
    """Returns the run's length in steps, where an epoch has `epoch_size` samples."""
    return train.steps or math.ceil((train.epochs or 0) * epoch_size / train.global_batch)


def learning_rate(train: TrainSettings, step: int, steps: int, first_steps: int | None = None) -> float:
    """Returns the rate of `step`, from 1 to `steps`: a linear warm-up to `train.lr`, and then `train.schedule`.

    `first_steps` is the length that the run began with. A `constant` or `wsd` run keeps the warm-up of that length,
    since a longer one could put a lengthened run back into it.
    """
    warmup_basis = steps if train.schedule == "cosine" else min(steps, first_steps or steps)
    warmup = int(train.warmup_share * warmup_basis)
    if step <= warmup:
        return train.lr * step / warmup
    if train.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2
    else:
        decay_steps = max(1, int(train.decay_share * steps))
        if train.schedule == "constant" or step <= steps - decay_steps:
            return train.lr
        height = (steps - step) / decay_steps
    return train.lr * (train.final_lr_share + (1 - train.final_lr_share) * height)


class SampleNumbers(Sequence[range]):
    """The sample numbers of each of one rank's micro-batches.

    Args:
        batching: How a step's samples are shared out.
        data_rank: This rank's place among the data-parallel ranks. Tensor-parallel peers share it, so they get the
            same samples and the same noise.
        start: The first sample number of any rank.
        stop: The number after the last.
    """

    def __init__(self, batching: Batching, data_rank: int, start: int, stop: int) -> None:
        self._size = batching.micro_batch
        self._starts = range(start + data_rank * self._size, stop, batching.data_ranks * self._size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        return range(self._starts[index], self._starts[index] + self._size)
