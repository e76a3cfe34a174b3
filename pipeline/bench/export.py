"""Times `wam export`, and loading the exported weights onto the device. At full size it stores 36 GB."""

import argparse
import math
from functools import partial

import torch

from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import DTYPES, read_model
from wamkit.checkpoints.store import checkpoint_url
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
from wamkit.pipeline.bench.plain_copy import PlainCopy, drop_from_cache
from wamkit.pipeline.bench.shapes import add_settings, read_settings
from wamkit.pipeline.bench.stored import add_location, store_weights, synthetic_run, temporary_folder, tensor_files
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
    """Returns the times and the memory of exporting and loading, beside plain copies of the same bytes."""
    settings, spec = read_settings(args)
    device = choose_device(settings.launch.device)
    dtype = DTYPES[settings.train.weights]
    shapes = stored_shapes(weight_table(WorldActionModel.on_meta(spec)))
    parameters = sum(map(math.prod, shapes.values()))
    exports = []
    loads = []
    export_floor = PlainCopy()
    load_floor = PlainCopy()
    with temporary_folder(args.at) as url:
        run_dir = storage.join(url, "run")
        out = storage.join(url, "model")
        store_weights(run_dir, synthetic_run(settings, spec), shapes, partial(random_weight, shapes=shapes, seed=0))
        masters = tensor_files(checkpoint_url(run_dir, 1))
        for _ in range(args.repeats):
            storage.remove(out)
            drop_from_cache(masters)
            reset_peak_memory(device)
            exports.append(time_call(partial(export_model, run_dir, out), device))
            export_memory = peak_memory(device)
            files = tensor_files(out)
            export_floor.read(masters)
            export_floor.write(url, list(map(storage.size, files)))
        for _ in range(args.repeats):
            drop_from_cache(files)
            reset_peak_memory(device)
            loads.append(time_call(partial(_load, out, device, dtype), device))
            load_memory = peak_memory(device)
            reset_peak_memory(device)
            load_floor.read(files, keep=device.type == "cpu")
    size = parameters * dtype.itemsize
    return {
        "device": device_name(device),
        "gb": round(size / 1e9, 3),
        "export": export_floor.report(exports, 4 * parameters + size) | export_memory,
        "load": load_floor.report(loads, size) | load_memory,
    }


def _load(url: str, device: torch.device, dtype: torch.dtype) -> None:
    folder = read_model(url)
    load_weights(WorldActionModel.on_meta(folder.spec), folder.tensors(), device, dtype, url)
