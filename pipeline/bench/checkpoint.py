"""Saves and loads one of eight ranks' share of a checkpoint: weights and Adam's moments, between device and storage."""

import argparse
import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from wamkit.checkpoints import store
from wamkit.checkpoints.tensors import Shapes
from wamkit.pipeline.bench.measure import Figures, add_repeats, device_name, forget_peaks, peaks, seconds_of, spread
from wamkit.pipeline.bench.shapes import add_settings, read_settings
from wamkit.pipeline.bench.step import first_ranks
from wamkit.pipeline.bench.stored import PlainFile, add_place, made_up_run, new_folder
from wamkit.pipeline.model.weights import stored_shapes, weight_table
from wamkit.pipeline.training.lora import model_to_train
from wamkit.pipeline.training.ranks import Placement, Ranks, join_ranks
from wamkit.pipeline.training.saver import Saver
from wamkit.pipeline.training.transfer import share_reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_place(parser)
    add_repeats(parser, 3)


def run(args: argparse.Namespace) -> Figures:
    settings, spec = read_settings(args, "parallel.tensor=1")
    trained = stored_shapes([weight for weight in weight_table(model_to_train(spec, settings)) if not weight.frozen])
    shapes = dict(list(trained.items())[: first_ranks(list(map(math.prod, trained.values())))])
    size = 4 * len(store.KINDS) * sum(map(math.prod, shapes.values()))
    with (
        TemporaryDirectory(prefix="wamkit-") as meeting,
        join_ranks(Placement(0, 1, 0, f"file://{meeting}/ranks"), settings) as ranks,
        new_folder(args.at) as url,
        closing(Saver(url, made_up_run(settings, spec), 1, ranks, lambda: None)) as saver,
    ):
        forget_peaks(ranks.device)
        pauses, saves, loads = _time(saver, shapes, args.repeats)
        memory, plain = peaks(ranks.device), PlainFile(url, size)
    return {
        "what": "one of eight ranks' share of a checkpoint, communication excluded",
        "device": device_name(ranks.device),
        "gb": round(size / 1e9, 3),
        "training_pause_ms": spread(pauses),
        "save": plain.report(saves, written=size),
        "load": plain.report(loads, read=size),
        "floor": plain.rates(),
    } | memory


def _time(saver: Saver, shapes: Shapes, repeats: int) -> tuple[list[float], list[float], list[float]]:
    device = saver.ranks.device
    tensors = {name: torch.rand(shape, device=device) for name, shape in shapes.items()}

    def gather(kind: str) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor.clone()) for name, tensor in tensors.items())

    pauses, saves, loads = [], [], []
    for step in range(1, repeats + 1):
        pauses.append(seconds_of(partial(saver.begin, store.Progress(step=step), shapes, gather), device))
        saves.append(pauses[-1] + seconds_of(saver.finish, device))
        loads.append(seconds_of(partial(_load, saver.run_dir, tensors, saver.ranks), device))
    return pauses, saves, loads


def _load(run_dir: str, places: dict[str, Tensor], ranks: Ranks) -> None:
    for kind in store.KINDS:
        files = store.find_checkpoint(run_dir).tensors(kind)
        for name, tensor in zip(files.shapes, share_reading(files.__getitem__, files.shapes, ranks), strict=True):
            places[name].copy_(tensor)
