"""What a Slurm job runs on each node: one `wam` command, watched so that the job is requeued when it is stopped."""

import json
import math
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wamkit.configs.system.signals import INTERRUPTED, on_stop_signal
from wamkit.launchers.slurm import requeue
from wamkit.launchers.slurm.client import SlurmError
from wamkit.launchers.slurm.requeue import say

POLL_SECONDS = 5
# A job that reaches its time limit is not requeued by Slurm, so it requeues itself this long before, saved or not.
MARGIN_SECONDS = 15
# How long a node that failed waits to hear that it only lost another, whose store was away.
GRACE_SECONDS = 15
# A start that lasted this long had its store for a while, so the outage that ends it is a new one.
WORKED_SECONDS = 3600


class JobFile(NamedTuple):
    """What a job is to run. It is stored as JSON beside the job's script."""

    commands: list[list[str]]  # of `wam`, one for each task of an array
    may_requeue: bool
    outage_requeues: int


class SlurmJob:
    """One node's part in one start of a job. Nodes tell each other how they ended by files beside `path`."""

    def __init__(self, path: Path) -> None:
        env = os.environ
        self.file = JobFile(**json.loads(path.read_text()))
        self.script = path.with_suffix(".sh")
        self.began = time.monotonic()
        self.task = int(env.get("SLURM_ARRAY_TASK_ID", 0))
        self.is_first = env["SLURM_PROCID"] == "0"
        self.is_alone = env["SLURM_STEP_NUM_TASKS"] == "1"
        self.is_signalled = False  # not an Event, whose `wait` takes a lock that the signal handler would need
        start = f"{env['SLURM_JOB_ID']}_{env.get('SLURM_RESTART_COUNT', 0)}"
        self.failed = path.with_name(f"{start}.failed")
        self.stopped = path.with_name(f"{start}.stopped")
        self.outages = path.with_name(f"{path.stem}_{self.task}.outages")

    def run(self) -> int:
        """Runs the command, and returns this node's exit status.

        Any status but 0 makes srun end the other nodes, so only one node may give such a status early.
        """
        with on_stop_signal(lambda: setattr(self, "is_signalled", True)):
            status = self._run_command()
            if status == 0:
                return 0
            if self.is_signalled:
                # When one node fails, srun stops the others with the very signal that a preemption sends.
                if _is_marked(self.failed):
                    return 1
                if not self.is_first:
                    return 0
            elif status != INTERRUPTED:
                return self._fail()
            if not _mark(self.stopped):
                return 0  # Another node requeues the job.
            return self._requeue()

    def _run_command(self) -> int:
        """Returns the command's status; or INTERRUPTED, with the command still saving, if time is nearly up."""
        command = subprocess.Popen([sys.executable, "-P", "-m", "wamkit.launchers", *self.file.commands[self.task]])
        while not self.is_signalled:
            if command.poll() is not None:
                # The command may have died of a signal that is still on its way to this process.
                time.sleep(1 if command.returncode else 0)
                return command.returncode
            time.sleep(0.2)
        command.terminate()
        say("\nAsked to stop: saving.")
        asked = -math.inf  # when Slurm was last asked for the job's end, which a preemption brings forward
        end = math.inf
        while command.poll() is None:
            if self.is_first and time.monotonic() - asked > POLL_SECONDS:
                with suppress(SlurmError):  # the last answer stands
                    end = requeue.end_time(POLL_SECONDS)
                asked = time.monotonic()
            if end - time.time() <= MARGIN_SECONDS:
                say("The save cannot finish in time; the last checkpoint stays good.")
                return INTERRUPTED
            time.sleep(0.2)
        return command.returncode

    def _fail(self) -> int:
        deadline = time.monotonic() + (0 if self.is_alone else GRACE_SECONDS)
        while not _is_marked(self.stopped):
            if time.monotonic() >= deadline:
                _mark(self.failed)
                return 1
            time.sleep(0.5)
        return 0

    def _requeue(self) -> int:
        if not self.file.may_requeue:
            say("The cluster file says `requeue: false`. The command that queued this job goes on from here.")
            return INTERRUPTED
        if count := self._count_outages():
            if count > self.file.outage_requeues:
                _mark(self.failed)
                say(
                    f"The store was away in {count} starts of this job in a row, so it is not requeued again "
                    "(outage_requeues). When the store is back, the command that queued this job goes on from here."
                )
                return 1
            say(f"The store is away: requeue {count} of at most {self.file.outage_requeues} in a row.")
        try:
            return requeue.requeue_job(self.script)
        except SlurmError as error:
            say(f"Slurm did not take this job again: {error}\nThe command that queued it goes on from here.")
            return INTERRUPTED

    def _count_outages(self) -> int:
        """Returns how many starts in a row have ended for want of the store, this one included."""
        count = 0 if self.is_signalled else 1
        with suppress(OSError):  # The store that is away may be this very file system.
            if count and time.monotonic() - self.began < WORKED_SECONDS and self.outages.exists():
                count += int(self.outages.read_text() or 0)
            self.outages.write_text(str(count))
        return count


def _mark(file: Path) -> bool:
    """Returns False if another node has made `file` already. A failing disk must not prevent the requeue."""
    try:
        file.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def _is_marked(file: Path) -> bool:
    with suppress(OSError):
        # A listing, since NFS remembers for a while that a name was not there.
        return file in file.parent.iterdir()
    return False


if __name__ == "__main__":
    sys.exit(SlurmJob(Path(sys.argv[1])).run())
