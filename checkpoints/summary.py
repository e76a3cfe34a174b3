"""Describes a run for `wam inspect`."""

from typing import Any

from wamkit.checkpoints.metrics import read_metrics
from wamkit.checkpoints.store import MILESTONES, committed_steps, read_run


def describe_run(run_dir: str) -> dict[str, Any]:
    """Returns what `wam inspect` shows of the run in `run_dir`."""
    run = read_run(run_dir)
    steps = committed_steps(run_dir)
    milestones = committed_steps(run_dir, MILESTONES)
    return {
        "kind": "run",
        "paradigm": run.spec.architecture.paradigm,
        "step": max(steps, default=0),
        "steps": run.steps,
        "finished": max(steps, default=0) >= run.steps,
        "checkpoints": steps,
        **({"milestones": milestones} if milestones else {}),
        **({"robots": [robot.name for robot in run.spec.robots]} if run.spec.robots else {}),
        "shards": run.settings["data"]["shards"],
        "data": [line.strip() for line in run.data_summary.splitlines()],
        "lora_rank": run.settings["model"].get("lora_rank", 0),
        "last_metrics": (read_metrics(run_dir) or [{}])[-1],
    }
