"""Takes the 6B model, with random weights, through import, both exports, loading and one chunk, and checks memory.

It needs Linux, 24 GiB of memory, 37 GB of disk and some minutes: python scripts/check_full_size.py [--at DIR]
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from wamkit.checkpoints.folder import DTYPES, read_model
from wamkit.checkpoints.formats.fastwam import write_fastwam
from wamkit.checkpoints.tensors import Shapes, TensorFiles, shapes_of
from wamkit.configs.load import load_settings
from wamkit.configs.spec import Statistics
from wamkit.pipeline import Policy
from wamkit.pipeline.bench.encoders import RandomText
from wamkit.pipeline.bench.measure import memory
from wamkit.pipeline.bench.stored import store_weights, synthetic_run
from wamkit.pipeline.model.initial import random_weight
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import stored_shapes, weight_table

MAX_CONVERSION_GB, MAX_LOAD_RATIO = 4, 1.2
WAM = [sys.executable, "-m", "wamkit.launchers"]


class RandomWeights(TensorFiles):
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes

    def __getitem__(self, name: str) -> torch.Tensor:
        return random_weight(name, self.shapes, 0)


def watch(*command: object) -> dict[str, float]:
    """Linux keeps no peak of anonymous memory, so it is sampled."""
    start, peak = time.monotonic(), 0
    with subprocess.Popen(list(map(str, command)), stdout=sys.stderr) as process:
        while process.poll() is None:
            peak = max(peak, memory("RssAnon", process.pid))
            time.sleep(0.005)
    if process.returncode:
        sys.exit(f"failed: {process.args!r}")
    figures = {"seconds": round(time.monotonic() - start, 1), "peak_anonymous_gb": round(peak / 1e9, 2)}
    print(figures, file=sys.stderr)
    return figures


def make_released(folder: Path, layers: int) -> None:
    with torch.device("meta"):
        model = WorldActionModel(
            load_settings("libero", [f"model.layers={layers}"]).model.architecture, 4096, [7], [8], (3, 14, 28)
        )
    write_fastwam(folder / "in.pt", RandomWeights(stored_shapes(weight_table(model))), "bf16", 0)
    values = dict(zip(Statistics.model_fields, (-1, 1, 0, 1), strict=True))
    rows = {size: {f"global_{name}": [value] * size for name, value in values.items()} for size in (7, 8)}
    (folder / "stats.json").write_text(json.dumps({"action": {"default": rows[7]}, "state": {"default": rows[8]}}))


def make_run(model: Path, run_dir: str) -> None:
    """A checkpoint with the model's weights as float32 masters."""
    folder = read_model(model)
    tensors = folder.tensors()
    store_weights(run_dir, synthetic_run(load_settings("libero"), folder.spec), shapes_of(tensors), tensors.__getitem__)


def weight_bytes(model: Path) -> int:
    config = read_model(model).config
    return config.parameters * DTYPES[config.precision].itemsize


def act(model: Path) -> dict[str, float]:
    start = time.monotonic()
    policy = Policy.from_pretrained(model, device="cpu")
    loaded, peak = time.monotonic(), memory("VmHWM")
    policy.text = RandomText(policy.spec.inputs)  # in place of umT5's 11 GB
    actions = policy.act(dict.fromkeys(policy.cameras, np.zeros((224, 224, 3), np.uint8)), np.zeros(8), "go", seed=0)
    assert actions.shape == (32, 7)
    return {
        "load_seconds": round(loaded - start, 1),
        "peak_over_weights": math.ceil(1000 * peak / weight_bytes(model)) / 1000,
        "chunk_seconds": round(time.monotonic() - loaded, 1),
    }


def check(folder: Path, layers: int) -> None:
    imported, model, run = folder / "imported", folder / "model", folder / "run"
    make_released(folder, layers)
    settings = ["--stats", folder / "stats.json", "--config", "simplewam-libero", "prepare.encoders=tiny"]
    figures = {"import": watch(*WAM, "import", folder / "in.pt", *settings, "--out", imported)}
    (folder / "in.pt").unlink()
    figures["export_pt"] = watch(*WAM, "export", imported, "--format", "pt", "--out", folder / "pt")
    shutil.rmtree(folder / "pt")
    make_run(imported, str(run))
    config = read_model(imported).config
    shutil.rmtree(imported)
    figures["export"] = watch(*WAM, "export", run, "--out", model)
    shutil.rmtree(run)
    assert read_model(model).config.weights_hash == config.weights_hash
    acted = json.loads(
        subprocess.run([sys.executable, __file__, "--act", model], stdout=subprocess.PIPE, check=True).stdout
    )
    print(json.dumps({"parameters": config.parameters, **figures, "policy": acted}, indent=1))
    worst = max(figure["peak_anonymous_gb"] for figure in figures.values())
    if worst >= MAX_CONVERSION_GB or acted["peak_over_weights"] >= MAX_LOAD_RATIO:
        sys.exit(f"over {MAX_CONVERSION_GB} GB to convert, or {MAX_LOAD_RATIO} times the weights to load")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--at", metavar="DIR", help="where the files go, until the end (default: TMPDIR)")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--act", type=Path, metavar="MODEL", help=argparse.SUPPRESS)
    parser.add_argument("--measure-load", type=Path, metavar="MODEL", help="print what loading adds, over the weights")
    args = parser.parse_args()
    if args.act:
        print(json.dumps(act(args.act)))
    elif args.measure_load:
        # torch imports more of itself on first leaving the meta device, which would dwarf a small model.
        torch.nn.Linear(1, 1, device="meta").to_empty(device="cpu")
        before = memory("VmRSS")
        Policy.from_pretrained(args.measure_load, device="cpu")
        print((memory("VmHWM") - before) / weight_bytes(args.measure_load))
    else:
        with TemporaryDirectory(prefix="wamkit-", dir=args.at) as folder:
            check(Path(folder), args.layers)


if __name__ == "__main__":
    main()
