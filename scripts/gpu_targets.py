"""Sets the results that `make gpu-check` has left in a folder beside the targets for one H100."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from statistics import fmean, median
from typing import Any

from wamkit.pipeline.bench.measure import rounded

WARM_UP, CURVE_STEPS = 10, 10
# A part that failed, or did not run, leaves no figure.
MISSING = (FileNotFoundError, KeyError, TypeError, ValueError)


def summarise(folder: Path, is_rehearsal: bool = False) -> dict[str, Any]:
    def read(name: str, *keys: str) -> Any:
        return reduce(getitem, keys, json.loads((folder / f"{name}.json").read_text()))

    def over_peer(name: str) -> float:
        return read(name, "samples_per_s") / read("fastwam-step", "step", "fastwam", "samples_per_s")

    def over_plain(kind: str) -> float:
        return read("accuracy", "fast_bf16", kind) / read("accuracy", "plain_bf16", kind)

    def act_over_peer() -> float:
        return read("fastwam-act", "act", "fastwam", "ms", "median") / read("chunk", "ms", "median")

    def prepare_over_peer() -> float:
        rate = "windows_per_second"
        return read("prepare", rate) / read("fastwam-prepare", "prepare", "fastwam", rate)

    targets: list[tuple[str, str, float, Callable[[], float]]] = [
        ("step, samples/s", "≥", 60, lambda: read("step", "samples_per_s")),
        ("step, over Fast-WAM", "≥", 1.7, lambda: over_peer("step")),
        ("FP8 step, samples/s", "≥", 80, lambda: read("step-fp8", "samples_per_s")),
        ("FP8 step, over Fast-WAM", "≥", 2.2, lambda: over_peer("step-fp8")),
        ("act, median ms", "≤", 20, lambda: read("chunk", "ms", "median")),
        ("act, 99th percentile ms", "≤", 22, lambda: read("chunk", "ms", "p99")),
        ("act, over compiled Fast-WAM", "≥", 2.5, act_over_peer),
        ("FP8 act, median ms", "≤", 14, lambda: read("chunk-fp8", "ms", "median")),
        ("prepare, windows/s", "≥", 100, lambda: read("prepare", "windows_per_second")),
        ("prepare, over Fast-WAM's VAE", "≥", 2, prepare_over_peer),
        # The bound is that of tests/test_fast_paths.py.
        ("error of gradients, fast over plain bf16", "≤", 1.5, lambda: over_plain("gradients")),
        ("error of actions, fast over plain bf16", "≤", 1.5, lambda: over_plain("actions")),
    ]
    summary: dict[str, Any] = {"targets": {}}
    for name, sign, bound, figure in targets:
        summary["targets"][name] = f"not measured (target {sign} {bound})"
        with suppress(*MISSING):
            is_met = figure() >= bound if sign == "≥" else figure() <= bound
            verdict = "only rehearsed" if is_rehearsal else "met" if is_met else "MISSED"
            summary["targets"][name] = f"{rounded(figure())}: {verdict} (target {sign} {bound})"
    with suppress(*MISSING):
        summary["device"] = read("step", "device")
    with suppress(*MISSING):
        summary["fp8_error"] = read("accuracy", "fp8")
    for name in ("train", "train-fp8", "train-zero1"):
        with suppress(*MISSING):
            summary[name] = _training(read(name))
    return summary


def _training(lines: list[dict[str, Any]]) -> dict[str, Any]:
    warm = lines[WARM_UP:] or lines
    figures = {key: median(line[key] for line in warm) for key in ("samples_per_s", "mfu", "data_wait_s", "memory_gb")}
    groups = (lines[start : start + CURVE_STEPS] for start in range(0, len(lines), CURVE_STEPS))
    # A skipped step has no loss.
    curve = [[line["loss"] for line in group if not line["skipped"]] for group in groups]
    return {key: rounded(value) for key, value in figures.items()} | {
        "skipped_steps": sum(line["skipped"] for line in lines),
        f"loss_of_each_{CURVE_STEPS}_steps": [rounded(fmean(losses)) if losses else None for losses in curve],
    }
