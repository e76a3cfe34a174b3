"""Saves and loads a checkpoint as the first of eight ranks: weights and Adam's moments, between device and storage."""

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
from wamkit.pipeline.bench.measure import Figures, add_repeats, device_name, forget_peaks, peaks, seconds_of, spread
from wamkit.pipeline.bench.shapes import add_settings, read_settings, refuse_settings
from wamkit.pipeline.bench.step import RANKS
from wamkit.pipeline.bench.stored import PlainFile, add_place, new_folder, synthetic_run
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.weights import stored_shapes, weight_table
from wamkit.pipeline.training.ranks import Placement, Ranks, join_ranks
from wamkit.pipeline.training.saver import Saver
from wamkit.pipeline.training.transfer import broadcast_load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_place(parser)
    add_repeats(parser, 3)


class FirstOfEight(Ranks):
    """A rank that takes its place in a save beside seven others, which do not exist."""

    def __init__(self, alone: Ranks) -> None:
        super().__init__(alone.device, None, 1, alone.heartbeat)
        self.world = RANKS

    def gather(self, values: list[float]) -> Tensor:
        return torch.tensor([values])


def run(args: argparse.Namespace) -> Figures:
    refuse_settings(args, ("parallel.",), "a checkpoint is the same in every layout")
    settings, spec = read_settings(args, "parallel.tensor=1")
    shapes = stored_shapes([weight for weight in weight_table(model_to_train(spec, settings)) if not weight.frozen])
    pauses, saves, loads = [], [], []
    with (
        TemporaryDirectory(prefix="wamkit-") as meeting,
        join_ranks(Placement(0, 1, 0, f"file://{meeting}/ranks"), settings) as alone,
        new_folder(args.at) as url,
        closing(Saver(url, synthetic_run(settings, spec), 1, FirstOfEight(alone), lambda: None)) as saver,
    ):
        device = alone.device
        forget_peaks(device)
        gather = partial(_gather, shapes, torch.rand(max(map(math.prod, shapes.values())), device=device))
        for step in range(1, args.repeats + 1):
            pauses.append(seconds_of(partial(saver.begin, store.Progress(step=step), shapes, gather), device))
            saves.append(pauses[-1] + seconds_of(saver.finish, device))
            folder = store.checkpoint_url(url, step)
            files = [storage.join(folder, name) for name in storage.list_names(folder) if name != store.MANIFEST]
            loads.append(seconds_of(partial(_load, files, alone), device))
        size = sum(4 * math.prod(shape) for file in files for shape in TensorFiles([file]).shapes.values())
        memory, plain = peaks(device), PlainFile(url, size)
    return {
        "what": "a checkpoint as the first of eight ranks saves and loads it, communication excluded",
        "device": device_name(device),
        "checkpoint_gb": round(4 * len(store.KINDS) * sum(map(math.prod, shapes.values())) / 1e9, 3),
        "gb": round(size / 1e9, 3),
        "training_pause_ms": spread(pauses),
        "save": plain.report(saves, written=size),
        "load": plain.report(loads, read=size),
        "floor": plain.rates(),
    } | memory


def _gather(shapes: Shapes, values: Tensor, kind: str) -> Iterator[tuple[str, Tensor]]:
    """Every rank puts every tensor together, whoever stores it."""
    return ((name, values[: math.prod(shape)].view(shape).clone()) for name, shape in shapes.items())


def _load(files: list[str], ranks: Ranks) -> None:
    for file in files:
        tensors = TensorFiles([file])
        deque(broadcast_load(tensors.__getitem__, tensors.shapes, ranks), maxlen=0)
