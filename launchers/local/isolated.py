"""Runs work one piece after another, each in a process of its own, so that none inherits another's memory."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory

from wamkit.configs.settings import Settings
from wamkit.configs.system.signals import INTERRUPTED, on_stop_signal
from wamkit.launchers.cli import main, report_errors
from wamkit.launchers.local.processes import die_with_parent

log = logging.getLogger(__name__)


def run_command(words: Sequence[str], settings: Settings | None = None) -> int:
    """The status of that `wam` command."""
    if not settings:
        return run_isolated(partial(main, words))
    with TemporaryDirectory(prefix="wamkit-") as folder:
        (config := Path(folder, "settings.yaml")).write_text(settings.model_dump_json(), "utf-8")
        return run_command([*words, f"--config={config}"])


def run_isolated(work: Callable[[], int | None]) -> int:
    """Its status. A stop signal is passed on, and gives INTERRUPTED however the work ends."""
    context, stopped = multiprocessing.get_context("forkserver"), threading.Event()
    context.set_forkserver_preload(["torch"])  # seconds saved for each of a hundred commands
    ended, held = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=[work, held])

    def forward() -> None:
        stopped.set()
        if child.pid:
            child.terminate()

    with on_stop_signal(forward):
        child.start()
        held.close()
        if stopped.is_set():  # while it was starting
            child.terminate()
        # A signal to the whole group kills the fork server, and `join` alone would then not wait for the child's save.
        wait([ended])
        child.join()
    if stopped.is_set():
        return INTERRUPTED
    if (status := child.exitcode or 0) < 0:
        log.error("It died of %s; SIGKILL often means a lack of memory.", signal.Signals(-status).name)
    return status


def _child(work: Callable[[], int | None], held: Connection) -> None:
    os.set_inheritable(held.fileno(), False)  # A helper process that lingers must not keep the parent waiting.
    threading.Thread(target=die_with_parent, daemon=True).start()
    sys.exit(report_errors(work))
