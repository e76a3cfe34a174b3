"""Runs part i of n of some work in each of n processes on this machine."""

import errno
import os
import pickle
import signal
import sys
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system.machine import usable_cores
from wamkit.configs.system.processes import describe_exit, start_child
from wamkit.configs.system.signals import INTERRUPTED, STOP_SIGNALS, Interrupted, on_stop_signal
from wamkit.launchers.local.exit_status import report_errors

MAX_MESSAGE = 12_000  # characters; an error must fit in its pipe, which is read only after the child has ended


class _Child(NamedTuple):
    number: int
    process: BaseProcess
    errors: Connection


def run_processes(work: Callable[[int, int], None], count: int) -> None:
    """Calls `work(i, count)` for each i, side by side. A single part runs in this process.

    Stop signals are passed on to every part, and the failure of one part ends the others.

    Raises:
        Interrupted: A part was stopped before it had finished.
        UserError: A part failed or was killed.
    """
    if count == 1:
        work(0, 1)
        return
    running: dict[object, _Child] = {}
    was_stopped = False

    def forward_signal() -> None:
        for child in list(running.values()):
            child.process.terminate()

    try:
        for number in range(count):
            errors, theirs = Pipe(duplex=False)
            # The work is pickled apart, because loading it may import torch, which must wait until the child is set up.
            process = start_child(_run_part, pickle.dumps(work), number, count, theirs)
            running[process.sentinel] = _Child(number, process, errors)
        with on_stop_signal(forward_signal):
            while running:
                ended = wait([child.process.sentinel for child in running.values()])[0]
                was_stopped |= _join(running.pop(ended)) == INTERRUPTED
    finally:
        for child in running.values():
            child.process.kill()
            child.process.join()
    if was_stopped:
        raise Interrupted


def _join(child: _Child) -> int:
    """Returns 0 or INTERRUPTED for a child that has ended in good order, and raises for any other."""
    child.process.join()
    status = child.process.exitcode or 0
    if -status in STOP_SIGNALS:
        # It was stopped before it was ready to save, and the others may be waiting for it.
        raise Interrupted
    message = _last_message(child.errors)
    if status == INTERRUPTED and message:
        raise StoreUnavailable(errno.EIO, message)
    if status not in (0, INTERRUPTED):
        raise UserError(message or f"process {child.number} {describe_exit(status)}; the others were stopped")
    return status


def _last_message(errors: Connection) -> str | None:
    try:
        return str(errors.recv()) if errors.poll() else None
    except EOFError:
        return None


def _run_part(work: bytes, number: int, count: int, errors: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Processes that each took every core would fight over them.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // count)))
    # The parent prints the error, so that one which all processes meet appears once.
    status = report_errors(lambda: pickle.loads(work)(number, count), lambda text: errors.send(text[:MAX_MESSAGE]))
    sys.exit(status)
