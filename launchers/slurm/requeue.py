"""Puts the Slurm job that this process is part of back in the queue."""

import math
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

from wamkit.configs.system.signals import INTERRUPTED
from wamkit.launchers.slurm.client import SlurmError, call, call_with_retries, sbatch

SETTLE_SECONDS = 2


def say(text: str) -> None:
    """Writes a line to the job's log."""
    with suppress(OSError):  # The log may lie on the disk that has failed.
        print(text, file=sys.stderr, flush=True)


def end_time(seconds: float) -> float:
    """Returns the Unix time at which Slurm will end this job. Slurm has `seconds` to answer."""
    answer = call("squeue", "-h", "-j", _this_job(), "-o", "%T %e", seconds=seconds)
    state, _, end = answer.strip().partition(" ")
    return int(end) if state == "RUNNING" and end.isdigit() else math.inf


def requeue_job(script: Path) -> int:
    """Requeues this job, or else submits its `script` again. Returns the status that this start must end with."""
    job = _this_job()
    # After `scancel`, or a requeue by Slurm itself, the job is no longer running.
    with suppress(SlurmError):  # with no answer, the requeue is still worth a try
        if not _is_running(job):
            return INTERRUPTED
    say(f"Requeueing job {job}.")
    try:
        call_with_retries("scontrol", "requeue", job)
    except SlurmError as error:
        if _is_running(job):
            say(f"Slurm does not requeue it: {error}")
            return _submit_again(job, script)
    # Not 0, which could start the next job of the chain.
    return INTERRUPTED


def _this_job() -> str:
    # An array's last task has the array's own SLURM_JOB_ID, which to Slurm's commands means every task.
    env = os.environ
    is_task = "SLURM_ARRAY_TASK_ID" in env
    return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if is_task else env["SLURM_JOB_ID"]


def _is_running(job: str) -> bool:
    return call_with_retries("squeue", "-h", "-j", job, "-o", "%T").strip() == "RUNNING"


def _submit_again(job: str, script: Path) -> int:
    old, _, task = job.partition("_")
    same_task = [f"--array={task}"] if task else []
    new = sbatch(script, f"--dependency=afterany:{job}", *same_task)
    say(f"It goes on as job {new}, with its log beside this one.")
    # Tasks of one array may do this at the same moment, and undo each other's change, so each looks again.
    for _ in range(10):
        if not _hand_over_dependents(old, new, keep_old=bool(task)):
            # The chain still waits for the array's other tasks, so this one must not count as failed.
            return 0 if task else INTERRUPTED
        time.sleep(SETTLE_SECONDS if task else 0)
    raise SlurmError(f"the rest of the chain does not wait for job {new}")


def _hand_over_dependents(old: str, new: str, keep_old: bool) -> bool:
    """Makes the jobs that wait for `old` wait for `new`. Returns whether any had to be changed."""
    changed = False
    listing = call_with_retries("squeue", "-h", "-a", "-u", str(os.getuid()), "-t", "PENDING", "-o", "%F %E")
    for line in listing.splitlines():
        waiting, _, text = line.partition(" ")
        # As in `afterok:12_*(unfulfilled),afterany:13(unfulfilled)`.
        waits = re.findall(r"(after\w*):(\d+(?:_\d+)?)", text)
        kinds = [kind for kind, job in waits if job == old]
        if kinds and waiting != new and (kinds[0], new) not in waits:
            waits = [(kind, job) for kind, job in waits if keep_old or job != old] + [(kinds[0], new)]
            dependency = ",".join(f"{kind}:{job}" for kind, job in waits)
            call_with_retries("scontrol", "update", f"JobId={waiting}", f"Dependency={dependency}")
            changed = True
    return changed
