"""Runs part i of n of some work in n processes on this machine."""

import errno
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system.machine import usable_cores
from wamkit.configs.system.signals import INTERRUPTED, STOP_SIGNALS, on_stop_signal
from wamkit.launchers.cli import report_errors

# Takes (i, n) and returns whether it finished, rather than stopped on a signal.
Work = Callable[[int, int], bool]


def run_processes(work: Work, count: int) -> bool:
    """Whether every part finished. Stop signals are passed on, and one failure ends all parts."""
    if count == 1:
        return work(0, 1)
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe(duplex=False) for _ in range(count)]
    # Pickled apart, since loading it may import torch, which must wait until the child is set up.
    children: list[BaseProcess] = [
        context.Process(target=_child, args=(pickle.dumps(work), index, count, pipes[index][1]))
        for index in range(count)
    ]
    running: dict[object, int] = {}

    def forward() -> None:
        for index in list(running.values()):
            children[index].terminate()

    try:
        for index, child in enumerate(children):
            child.start()
            running[child.sentinel] = index
        with on_stop_signal(forward):
            while running:
                index = running.pop(wait([children[index].sentinel for index in running.values()])[0])
                children[index].join()
                status = children[index].exitcode or 0
                if -status in STOP_SIGNALS:  # stopped before it was ready to save, and the others may wait for it
                    return False
                message = pipes[index][0].recv() if pipes[index][0].poll() else None
                if status == INTERRUPTED and message:
                    raise StoreUnavailable(errno.EIO, message)
                if status not in (0, INTERRUPTED):
                    raise UserError(message or _cause(index, status))
    finally:
        for index in running.values():
            children[index].kill()
            children[index].join()
    return all(child.exitcode == 0 for child in children)


def _cause(index: int, status: int) -> str:
    if status == -signal.SIGKILL:
        return f"process {index} was killed, perhaps for lack of memory; the others were stopped"
    cause = f"died of {signal.Signals(-status).name}" if status < 0 else "failed"
    return f"process {index} {cause}; the others were stopped"


def _child(work: bytes, index: int, count: int, errors: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=die_with_parent, daemon=True).start()
    # Processes that each took every core would fight over them.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    # The parent tells the error, so that one which all processes meet is told once. It must fit in the pipe.
    status = report_errors(
        lambda: 0 if pickle.loads(work)(index, count) else INTERRUPTED, tell=lambda text: errors.send(text[:12_000])
    )
    sys.exit(status)


def die_with_parent() -> None:
    # After `kill -9` of the launcher, an orphan would go on writing beside the restarted job.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)
