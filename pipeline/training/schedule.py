"""How a run is cut into steps and micro-batches, and each step's learning rate."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings, TrainSettings


class Batching(NamedTuple):
    data_ranks: int
    micro_batch: int
    accumulation: int


def plan_batches(settings: Settings, world: int) -> Batching:
    """Refuses a layout that cannot work on `world` processes."""
    train, parallel = settings.train, settings.parallel
    if world % parallel.tensor:
        raise UserError(f"parallel.tensor={parallel.tensor} does not divide the {world} processes (launch.processes)")
    data_ranks = world // parallel.tensor
    share, rest = divmod(train.global_batch, data_ranks)
    if rest:
        raise UserError(
            f"train.global_batch={train.global_batch} cannot be shared evenly by {data_ranks} data-parallel ranks; "
            f"use a multiple of {data_ranks}, or another number of processes"
        )
    fits = [size for size in range(1, min(share, train.micro_batch or train.max_micro_batch) + 1) if share % size == 0]
    if train.micro_batch not in (None, fits[-1]):
        raise UserError(
            f"train.micro_batch={train.micro_batch} does not divide the {share} samples that each rank takes of "
            f"train.global_batch={train.global_batch}; use {format_list(reversed(fits))}"
        )
    return Batching(data_ranks, fits[-1], share // fits[-1])


def zero_stage(settings: Settings, batching: Batching) -> int:
    """On one rank ZeRO 1 has nothing to share out, and its copies take a fifth of a small model's step."""
    parallel = settings.parallel
    is_alone = batching.data_ranks == parallel.tensor == 1
    needs_masters = parallel.offload or settings.train.weights != "fp32"
    return 0 if parallel.zero == 1 and is_alone and not needs_masters else parallel.zero


def count_steps(train: TrainSettings, epoch_size: int) -> int:
    return train.steps or math.ceil((train.epochs or 0) * epoch_size / train.global_batch)


def learning_rate(train: TrainSettings, step: int, steps: int) -> float:
    """Of step 1…`steps`: a linear warm-up, then half a cosine down to `final_lr_share` of the rate."""
    warmup = int(train.warmup_share * steps)
    if step <= warmup:
        return train.lr * step / warmup
    cosine = (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2
    return train.lr * (train.final_lr_share + (1 - train.final_lr_share) * cosine)


class SampleNumbers(Sequence[range]):
    """One rank's micro-batches of samples `start`…`stop`. Tensor-parallel peers share a `data_rank`, and so noise."""

    def __init__(self, batching: Batching, data_rank: int, start: int, stop: int) -> None:
        self._size = batching.micro_batch
        self._starts = range(start + data_rank * self._size, stop, batching.data_ranks * self._size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        return range(self._starts[index], self._starts[index] + self._size)
