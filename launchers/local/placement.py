"""Finds where this command stands: alone, or as one task of `srun` or `torchrun`."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from wamkit.configs.errors import UserError
from wamkit.configs.settings import LaunchSettings


class Task(NamedTuple):
    """This command's place among the commands that make up a training job."""

    number: int
    tasks: int
    number_on_node: int
    processes: int  # how many ranks this task starts
    rendezvous: str  # where the ranks meet, as torch.distributed's `init_method`


@contextmanager
def this_task(launch: LaunchSettings) -> Iterator[Task]:
    """Yields this command's task, from the variables that `torchrun` or `srun` has set, if either has."""
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys():
        yield _torchrun_task(launch)
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_typed_in_a_shell():
        yield _srun_task(launch)
    else:
        # All ranks are on this machine, so nothing need listen on the network.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        with TemporaryDirectory(prefix="wamkit-") as folder:
            yield Task(0, 1, 0, _local_processes(launch), f"file://{Path(folder, 'ranks')}")


def _torchrun_task(launch: LaunchSettings) -> Task:
    env = os.environ
    _check_processes(launch, int(env.get("LOCAL_WORLD_SIZE", 1)), "torchrun")
    return Task(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["LOCAL_RANK"]), 1, "env://")


def _srun_task(launch: LaunchSettings) -> Task:
    env = os.environ
    # Slurm writes the counts as in `8(x3),4`.
    tasks_on_node = max(map(int, re.findall(r"(?:^|,)(\d+)", env["SLURM_STEP_TASKS_PER_NODE"])))
    if tasks_on_node > 1:
        _check_processes(launch, tasks_on_node, "srun")
    return Task(
        number=int(env["SLURM_PROCID"]),
        tasks=int(env["SLURM_STEP_NUM_TASKS"]),
        number_on_node=int(env["SLURM_LOCALID"]),
        processes=1 if tasks_on_node > 1 else _local_processes(launch),
        rendezvous=_slurm_rendezvous(),
    )


def _is_typed_in_a_shell() -> bool:
    """Under `srun -n2 --pty bash` only the first task is the user's shell, and no other runs this command."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    # An `srun wam train` that is typed in such a shell inherits the variable, but its tasks are no bare shells.
    try:
        task = os.environ.get("SLURM_TASK_PID")
        arguments = psutil.Process(int(task)).cmdline()[1:] if task else []
    except psutil.Error:  # the task is outside this container
        return os.isatty(0)
    return all(argument.startswith("-") for argument in arguments)


def _check_processes(launch: LaunchSettings, started: int, starter: str) -> None:
    if launch.processes not in (None, started):
        raise UserError(f"launch.processes={launch.processes}, but {starter} started {started} on each node; unset it")


def _local_processes(launch: LaunchSettings) -> int:
    if launch.device == "cpu":
        return launch.processes or 1
    import torch

    gpus = torch.cuda.device_count()
    if gpus and (launch.processes or 0) > gpus:
        raise UserError(f"launch.processes={launch.processes}, but this machine has {gpus} GPUs; each needs its own")
    return launch.processes or gpus or 1


def _slurm_rendezvous() -> str:
    env = os.environ
    first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]  # gpu03 of gpu[03-05,09],x
    host = env.get("MASTER_ADDR") or first_node
    # Jobs that share a node, and a job and its restart, must not meet on one port.
    attempt = 31 * int(env["SLURM_JOB_ID"]) + 7 * int(env.get("SLURM_RESTART_COUNT", 0)) + int(env["SLURM_STEP_ID"])
    port = env.get("MASTER_PORT") or 20000 + attempt % 10000
    return f"tcp://{host}:{port}"
