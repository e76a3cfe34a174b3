"""Trains on this machine, or as this machine's share of a job that `srun` or `torchrun` has started."""

import threading
from functools import partial
from typing import Any, NamedTuple

from wamkit.checkpoints.metrics import read_metrics
from wamkit.configs.settings import Settings
from wamkit.configs.system.signals import Interrupted, on_stop_signal
from wamkit.launchers.local.placement import Task, this_task
from wamkit.launchers.local.processes import run_processes
from wamkit.launchers.workflows.arguments import require_settings
from wamkit.launchers.workflows.caller import restoring_process
from wamkit.pipeline.training.schedule import plan_batches


class TrainResult(NamedTuple):
    """A finished run."""

    run_dir: str
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl; empty in every task of a job but the first

    @property
    def summary(self) -> str:
        """A sentence on the last validation of each robot, as `wam train` prints them."""
        last = self.metrics[-1] if self.metrics else {}
        sentences = [_describe_error(key, last) for key in last if key.removeprefix("seen_").startswith("action_mse")]
        return "\n".join(filter(None, sentences)) or f"Trained {self.run_dir}."


def _describe_error(key: str, metrics: dict[str, Any]) -> str | None:
    """`key` is such as `action_mse`, or `seen_action_mse/ROBOT`."""
    error = metrics[key]
    baseline = metrics.get(key.replace("action_mse", "mean_action_mse", 1))
    if error is None or not baseline:
        return None
    robot = key.partition("/")[2]
    episodes = "training episodes (none is held out)" if key.startswith("seen_") else "held-out episodes"
    return (
        f"Mean squared action error{f' of {robot}' if robot else ''} on {episodes}: {error:.4g}, "
        f"against {baseline:.4g} for always predicting the mean action ({error / baseline:.1%})."
    )


def train(settings: Settings) -> TrainResult:
    """Trains a model, or resumes from the last checkpoint in `run.dir`, as `wam train` does.

    It starts `launch.processes` ranks, by default one for each GPU. A single rank runs in the calling process.

    Args:
        settings: From `load_settings`, with `data.shards` and `run.dir` set.

    Returns:
        The run's folder, which `export` takes, and the metrics of every step.

    Raises:
        UserError: The settings do not fit the data, the machine or the checkpoint, or the run diverged.
        Interrupted: Ctrl-C or a signal stopped the run, after it had saved a checkpoint.
        OSError: The disk or the object store failed. Earlier checkpoints are intact.
    """
    check_ready_shards(require_settings(settings))
    with restoring_process(), this_task(settings.launch) as task:
        return train_task(settings, task)


def check_ready_shards(settings: Settings) -> None:
    """Refuses the `prepare` settings that the user chose, if `data.shards` was prepared with others."""
    if any(key.startswith("prepare.") for key in settings.chosen_keys):
        from wamkit.launchers.workflows.ready_shards import check_prepare_settings  # It imports torch.

        check_prepare_settings(settings, settings.chosen_keys)


def train_task(settings: Settings, task: Task) -> TrainResult:
    """Runs the ranks of one `task` of the job. It returns and raises as `train` does."""
    plan_batches(settings, task.tasks * task.processes)
    run_dir = str(settings.run.dir)
    try:
        run_processes(partial(_train_rank, settings, task), task.processes)
    except Interrupted:
        raise Interrupted(_describe_stop(run_dir) if task.number == 0 else "") from None
    return TrainResult(run_dir, read_metrics(run_dir) if task.number == 0 else [])


def _train_rank(settings: Settings, task: Task, index: int, count: int) -> None:
    stop = threading.Event()
    with on_stop_signal(stop.set):
        # These take seconds to import, and a signal that comes meanwhile must not kill the rank.
        from wamkit.pipeline.training import loop
        from wamkit.pipeline.training.ranks import Placement, join_ranks

        placement = Placement(
            rank=task.number * count + index,
            world=task.tasks * count,
            local_rank=task.number_on_node * count + index,
            rendezvous=task.rendezvous,
        )
        with join_ranks(placement, settings) as ranks:
            is_finished = loop.train(settings, ranks, stop)
    if not is_finished:
        raise Interrupted


def _describe_stop(run_dir: str) -> str:
    from wamkit.checkpoints.store import committed_steps

    return f"Stopped. The same command goes on after step {max(committed_steps(run_dir), default=0)}."
