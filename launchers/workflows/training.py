"""Starts this machine's ranks of a training job."""

import logging
import threading
from functools import partial

from wamkit.checkpoints.metrics import read_metrics
from wamkit.configs.settings import Settings
from wamkit.configs.system.signals import on_stop_signal
from wamkit.launchers.local.placement import Task
from wamkit.launchers.local.processes import run_processes
from wamkit.pipeline.training.schedule import plan_batches

log = logging.getLogger(__name__)


def train_here(settings: Settings, task: Task) -> bool:
    """Whether the run is finished, rather than stopped on a signal."""
    plan_batches(settings, task.tasks * task.processes)
    finished = run_processes(partial(_rank, settings, task), task.processes)
    if not finished and task.number == 0:
        from wamkit.checkpoints.store import committed_steps
        from wamkit.pipeline.training.resume import run_dir_of

        step = max(committed_steps(run_dir_of(settings)), default=0)
        log.info("Stopped. The same command goes on after step %d.", step)
    return finished


def _rank(settings: Settings, task: Task, index: int, count: int) -> bool:
    stop = threading.Event()
    with on_stop_signal(stop.set):
        from wamkit.pipeline.training.loop import train
        from wamkit.pipeline.training.ranks import Placement, join_ranks

        local_rank = task.number_on_node * count + index
        placement = Placement(task.number * count + index, task.tasks * count, local_rank, task.rendezvous)
        with join_ranks(placement, settings) as ranks:
            return train(settings, ranks, stop)


def describe_result(run_dir: str) -> str:
    line = (read_metrics(run_dir) or [{}])[-1]
    prefix, episodes = (
        ("", "held-out episodes") if "action_mse" in line else ("seen_", "training episodes (none is held out)")
    )
    error, baseline = line.get(f"{prefix}action_mse"), line.get(f"{prefix}mean_action_mse")
    if error is None or not baseline:
        return f"Trained {run_dir}."
    against = f"against {baseline:.4g} for always predicting the mean action ({error / baseline:.1%})"
    return f"Mean squared action error on {episodes}: {error:.4g}, {against}."
