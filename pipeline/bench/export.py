"""Times `wam export`, and loading the exported weights onto the device. At full size it stores 36 GB."""

import argparse
import math
from functools import partial

import torch

from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import DTYPES, read_model
from wamkit.configs.system import storage
from wamkit.pipeline.bench.measure import (
    Figures,
    add_repeats,
    device_name,
    peak_memory,
    reset_peak_memory,
    suggest_smaller_batch,
    time_call,
)
from wamkit.pipeline.bench.shapes import add_settings, read_settings
from wamkit.pipeline.bench.stored import StorageFloor, add_location, store_weights, synthetic_run, temporary_folder
from wamkit.pipeline.model.initial import random_weight
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import load_weights, stored_shapes, weight_table
from wamkit.pipeline.runtime.device import choose_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    add_settings(parser)
    add_location(parser)
    add_repeats(parser, 3)


@suggest_smaller_batch
def run(args: argparse.Namespace) -> Figures:
    """Returns the times and the memory of exporting and loading, beside the storage's own rates."""
    settings, spec = read_settings(args)
    device = choose_device(settings.launch.device)
    dtype = DTYPES[settings.train.weights]
    shapes = stored_shapes(weight_table(WorldActionModel.on_meta(spec)))
    parameters = sum(map(math.prod, shapes.values()))
    exports = []
    with temporary_folder(args.at) as url:
        run_dir = storage.join(url, "run")
        out = storage.join(url, "model")
        store_weights(run_dir, synthetic_run(settings, spec), shapes, partial(random_weight, shapes=shapes, seed=0))
        reset_peak_memory(device)
        for _ in range(args.repeats):
            storage.remove(out)
            exports.append(time_call(partial(export_model, run_dir, out), device))
        export_memory = peak_memory(device)
        reset_peak_memory(device)
        loads = [time_call(partial(_load, out, device, dtype), device) for _ in range(args.repeats)]
        load_memory = peak_memory(device)
        floor = StorageFloor(url, 4 * parameters)
    return {
        "device": device_name(device),
        "gb": round(parameters * dtype.itemsize / 1e9, 3),
        "export": floor.report(exports, read=4 * parameters, written=parameters * dtype.itemsize) | export_memory,
        "load": floor.report(loads, read=parameters * dtype.itemsize) | load_memory,
        "floor": floor.rates(),
    }


def _load(url: str, device: torch.device, dtype: torch.dtype) -> None:
    folder = read_model(url)
    load_weights(WorldActionModel.on_meta(folder.spec), folder.tensors(), device, dtype, url)
