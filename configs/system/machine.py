"""What several layers need of the machine that they run on."""

import os
import stat
import sys
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def spin_less_if_busy() -> None:
    """Shortens OpenMP's busy-waiting if other work uses our cores. Call it before torch is imported.

    OpenMP's threads spin for milliseconds between operators. That is fastest on idle cores, but on shared ones they
    spin while the thread that they wait for has no core. Only the waiting changes, so no result does.
    """
    if sys.platform != "linux" or os.environ.get("OMP_NUM_THREADS") == "1" or "OMP_WAIT_POLICY" in os.environ:
        return
    percents = dict(enumerate(psutil.cpu_percent(0.1, percpu=True)))
    if any(percents.get(core, 0) > 50 for core in os.sched_getaffinity(0)):
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def private_folder(folder: Path) -> Path:
    """Makes `folder` if need be, and returns it. Raises PermissionError unless only this user can open it.

    On a shared node, other users must neither read what is kept there nor plant files of their own.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionError(f"{folder} is open to other users")
    return folder
