"""Packs all robots' validation windows into shared batches, so that a hundred robots need no more passes than one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby
from operator import itemgetter

import torch
from torch import Tensor

from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.data.batches import validation_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.model.batch import Batch, Conditions, Noise
from wamkit.pipeline.training.schedule import Batching, SampleNumbers


def shared_batches(
    dataset: TrainingData, spec: ModelSpec, counts: Sequence[int], batching: Batching, data_rank: int
) -> Iterator[tuple[Batch, Noise, Tensor]]:
    """Yields one rank's validation batches, each with its noise and with which of its samples [B] count.

    Args:
        dataset: The run's data.
        spec: The run's model.
        counts: How many windows to take of each robot.
        batching: How samples are shared out.
        data_rank: This rank's place among the data-parallel ranks.
    """
    total = sum(counts)
    # Under ZeRO 3 every rank must run the model equally often, so the last batches are filled with uncounted samples.
    padding = -total % (batching.micro_batch * batching.data_ranks)
    sizes = [*counts[:-1], counts[-1] + padding]
    windows = [(robot, number) for robot, size in enumerate(sizes) for number in range(size)]
    places = SampleNumbers(batching, data_rank, 0, len(windows))

    numbers_by_robot = defaultdict(list)
    pieces_in_batch = []
    for place in places:
        groups = [list(group) for _, group in groupby(windows[place.start : place.stop], itemgetter(0))]
        pieces_in_batch.append(len(groups))
        for group in groups:
            robot, first = group[0]
            numbers_by_robot[robot].append(range(first, first + len(group)))

    pieces = chain.from_iterable(
        validation_batches(dataset, spec, numbers, robot) for robot, numbers in numbers_by_robot.items()
    )
    for place, count in zip(places, pieces_in_batch, strict=True):
        batches, noises = zip(*(next(pieces) for _ in range(count)), strict=True)
        noise = Noise(*map(torch.cat, zip(*map(Noise.tensors, noises), strict=True)))
        yield _concatenate(batches), noise, torch.tensor(place) < total


def _concatenate(batches: Sequence[Batch]) -> Batch:
    parts = [batch.conditions for batch in batches]
    first_rows = accumulate((len(part.text) for part in parts), initial=0)
    moved = [part._replace(text_index=part.text_index + first) for part, first in zip(parts, first_rows, strict=False)]
    conditions = Conditions._make(map(torch.cat, zip(*moved, strict=True)))
    *tensors, _ = zip(*batches, strict=True)
    return Batch._make([*map(torch.cat, tensors), conditions])
