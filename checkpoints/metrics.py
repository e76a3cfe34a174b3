"""Reads a run's `metrics.jsonl`."""

import json
from contextlib import suppress
from typing import Any

from wamkit.configs.system import storage

METRICS = "metrics.jsonl"


def read_metrics(run_dir: str) -> list[dict[str, Any]]:
    """Returns the lines of the metrics in `run_dir`, one for each step. A run with no such file has none."""
    url = storage.join(run_dir, METRICS)
    if not storage.exists(url):
        return []
    lines = []
    for line in storage.read_bytes(url).splitlines():
        with suppress(ValueError):  # A kill may have cut the last line, and a power cut may have left anything.
            lines.append(json.loads(line))
    return lines
