"""Times saving and loading a checkpoint, with weights and Adam's moments, as the first of several ranks does it."""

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
from wamkit.checkpoints.tensors import Shapes, TensorFiles, new_tensor
from wamkit.configs.system import storage
from wamkit.pipeline.bench.measure import (
    Figures,
    add_repeats,
    device_name,
    peak_memory,
    positive,
    reset_peak_memory,
    summarize_ms,
    time_call,
)
from wamkit.pipeline.bench.plain_copy import PlainCopy, drop_from_cache
from wamkit.pipeline.bench.shapes import add_settings, read_settings, refuse_settings
from wamkit.pipeline.bench.step import RANKS
from wamkit.pipeline.bench.stored import add_location, synthetic_run, temporary_folder, tensor_files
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
    parser.add_argument(
        "--ranks", type=positive, default=RANKS, metavar="N", help=f"ranks that share a save (default: {RANKS})"
    )


class _FirstRank(Ranks):
    """A rank that takes its place in a save beside others, which do not exist."""

    def __init__(self, single_rank: Ranks, world: int) -> None:
        super().__init__(single_rank.device, None, 1, single_rank.heartbeat)
        self.world = world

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
    save_floor = PlainCopy()
    load_floor = PlainCopy()
    record = synthetic_run(settings, spec)
    with (
        TemporaryDirectory(prefix="wamkit-") as rendezvous,
        join_ranks(Placement(0, 1, 0, f"file://{rendezvous}/ranks"), settings) as single_rank,
        temporary_folder(args.at) as url,
        closing(Saver(url, record, 1, _FirstRank(single_rank, args.ranks), lambda: None)) as saver,
    ):
        device = single_rank.device
        largest = max(map(math.prod, shapes.values()))
        gather = partial(_gather, shapes, torch.rand(largest, device=device))
        for step in range(1, args.repeats + 1):
            reset_peak_memory(device)
            pauses.append(time_call(partial(saver.begin, store.Progress(step=step), shapes, gather), device))
            saves.append(pauses[-1] + time_call(saver.finish, device))
            memory = peak_memory(device)
            files = tensor_files(store.checkpoint_url(url, step))
            sizes = list(map(storage.size, files))
            save_floor.write(url, sizes)
            drop_from_cache(files)
            loads.append(time_call(partial(_load, files, single_rank), device))
            load_floor.read(files)
    return {
        "what": f"a checkpoint as the first of {args.ranks} ranks saves and loads it, communication excluded",
        "device": device_name(device),
        "checkpoint_gb": round(4 * len(store.KINDS) * sum(map(math.prod, shapes.values())) / 1e9, 3),
        "gb": round(sum(sizes) / 1e9, 3),
        "training_pause_ms": summarize_ms(pauses),
        "save": save_floor.report(saves, sum(sizes)),
        "load": load_floor.report(loads, sum(sizes)),
    } | memory


def _gather(shapes: Shapes, values: Tensor, kind: str) -> Iterator[tuple[str, Tensor]]:
    """Yields a copy of every tensor, since every rank takes part in gathering each one, whichever rank stores it."""
    for name, shape in shapes.items():
        yield name, new_tensor(shape, values.dtype, values.device).copy_(values[: math.prod(shape)].view(shape))


def _load(files: list[str], ranks: Ranks) -> None:
    for kind in store.KINDS:
        tensors = TensorFiles(file for file in files if file.rpartition("/")[2].startswith(f"{kind}-"))
        deque(broadcast_load(tensors.__getitem__, tensors.shapes, ranks), maxlen=0)
