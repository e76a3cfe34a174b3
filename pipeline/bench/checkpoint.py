"""Times saving and loading a checkpoint, with weights and Adam's moments, as the first of eight ranks does it."""

import argparse
import math
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from wamkit.checkpoints import store
from wamkit.checkpoints.tensors import Shapes, TensorFiles
from wamkit.configs.system import storage
from wamkit.pipeline.bench.measure import (
    Figures,
    add_repeats,
    device_name,
    peak_memory,
    reset_peak_memory,
    summarize_ms,
    time_call,
)
from wamkit.pipeline.bench.shapes import add_settings, read_settings, refuse_settings
from wamkit.pipeline.bench.step import RANKS
from wamkit.pipeline.bench.stored import StorageFloor, add_location, synthetic_run, temporary_folder
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.weights import stored_shapes, weight_table
from wamkit.pipeline.training.ranks import Placement, Ranks, join_ranks
from wamkit.pipeline.training.saver import Saver
from wamkit.pipeline.training.transfer import broadcast_load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    add_settings(parser)
    add_location(parser)
    add_repeats(parser, 3)


class _FirstOfEightRanks(Ranks):
    """A rank that takes its place in a save beside seven others, which do not exist."""

    def __init__(self, single_rank: Ranks) -> None:
        super().__init__(single_rank.device, None, 1, single_rank.heartbeat)
        self.world = RANKS

    def gather(self, values: list[float]) -> Tensor:
        return torch.tensor([values])


def run(args: argparse.Namespace) -> Figures:
    """Returns the times of saving and loading, and how long a save pauses training."""
    refuse_settings(args, ("parallel.",), "a checkpoint is the same in every layout")
    settings, spec = read_settings(args, "parallel.tensor=1")
    shapes = stored_shapes([weight for weight in weight_table(model_to_train(spec, settings)) if not weight.frozen])
    pauses = []
    saves = []
    loads = []
    with (
        TemporaryDirectory(prefix="wamkit-") as rendezvous,
        join_ranks(Placement(0, 1, 0, f"file://{rendezvous}/ranks"), settings) as single_rank,
        temporary_folder(args.at) as url,
        closing(Saver(url, synthetic_run(settings, spec), 1, _FirstOfEightRanks(single_rank), lambda: None)) as saver,
    ):
        device = single_rank.device
        reset_peak_memory(device)
        largest = max(map(math.prod, shapes.values()))
        gather = partial(_gather, shapes, torch.rand(largest, device=device))
        for step in range(1, args.repeats + 1):
            pauses.append(time_call(partial(saver.begin, store.Progress(step=step), shapes, gather), device))
            saves.append(pauses[-1] + time_call(saver.finish, device))
            folder = store.checkpoint_url(url, step)
            files = [storage.join(folder, name) for name in storage.list_names(folder) if name != store.MANIFEST]
            loads.append(time_call(partial(_load, files, single_rank), device))
        size = sum(4 * math.prod(shape) for file in files for shape in TensorFiles([file]).shapes.values())
        memory = peak_memory(device)
        floor = StorageFloor(url, size)
    return {
        "what": "a checkpoint as the first of eight ranks saves and loads it, communication excluded",
        "device": device_name(device),
        "checkpoint_gb": round(4 * len(store.KINDS) * sum(map(math.prod, shapes.values())) / 1e9, 3),
        "gb": round(size / 1e9, 3),
        "training_pause_ms": summarize_ms(pauses),
        "save": floor.report(saves, written=size),
        "load": floor.report(loads, read=size),
        "floor": floor.rates(),
    } | memory


def _gather(shapes: Shapes, values: Tensor, kind: str) -> Iterator[tuple[str, Tensor]]:
    """Yields a copy of every tensor, since every rank takes part in gathering each one, whichever rank stores it."""
    return ((name, values[: math.prod(shape)].view(shape).clone()) for name, shape in shapes.items())


def _load(files: list[str], ranks: Ranks) -> None:
    for file in files:
        tensors = TensorFiles([file])
        deque(broadcast_load(tensors.__getitem__, tensors.shapes, ranks), maxlen=0)
