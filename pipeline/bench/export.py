"""`wam export` of a checkpoint, and loading the model's weights onto the device. At full size it stores 36 GB."""

import argparse
import math
from functools import partial

import torch

from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import DTYPES, read_model
from wamkit.configs.system import storage
from wamkit.pipeline.bench.measure import Figures, add_repeats, device_name, fitting, forget_peaks, peaks, seconds_of
from wamkit.pipeline.bench.shapes import add_settings, read_settings
from wamkit.pipeline.bench.stored import PlainFile, add_place, new_folder, store_weights, synthetic_run
from wamkit.pipeline.model.initial import random_weight
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import load_weights, stored_shapes, weight_table
from wamkit.pipeline.runtime.device import choose_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_place(parser)
    add_repeats(parser, 3)


@fitting
def run(args: argparse.Namespace) -> Figures:
    settings, spec = read_settings(args)
    device, dtype = choose_device(settings.launch.device), DTYPES[settings.train.weights]
    shapes = stored_shapes(weight_table(WorldActionModel.on_meta(spec)))
    values, exports = sum(map(math.prod, shapes.values())), []
    with new_folder(args.at) as url:
        run_dir, out = storage.join(url, "run"), storage.join(url, "model")
        store_weights(run_dir, synthetic_run(settings, spec), shapes, partial(random_weight, shapes=shapes, seed=0))
        forget_peaks(device)
        for _ in range(args.repeats):
            storage.remove(out)
            exports.append(seconds_of(partial(export_model, run_dir, out), device))
        exporting = peaks(device)
        forget_peaks(device)
        loads = [seconds_of(partial(_load, out, device, dtype), device) for _ in range(args.repeats)]
        loading, plain = peaks(device), PlainFile(url, 4 * values)
    return {
        "device": device_name(device),
        "gb": round(values * dtype.itemsize / 1e9, 3),
        "export": plain.report(exports, read=4 * values, written=values * dtype.itemsize) | exporting,
        "load": plain.report(loads, read=values * dtype.itemsize) | loading,
        "floor": plain.rates(),
    }


def _load(url: str, device: torch.device, dtype: torch.dtype) -> None:
    folder = read_model(url)
    load_weights(WorldActionModel.on_meta(folder.spec), folder.tensors(), device, dtype, url)
