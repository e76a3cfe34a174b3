"""Runs pieces of work one after another, each in a process of its own, so that none inherits another's memory."""

import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory

from wamkit.configs.settings import Settings
from wamkit.configs.system.processes import describe_exit, start_child
from wamkit.configs.system.signals import INTERRUPTED, Interrupted, on_stop_signal
from wamkit.launchers.cli import main
from wamkit.launchers.local.exit_status import report_errors

log = logging.getLogger(__name__)


def run_command(words: Sequence[str], settings: Settings | None = None) -> bool:
    """Runs the `wam` command `words` with those `settings`, as `run_isolated` runs any work."""
    if not settings:
        return run_isolated(partial(main, words))
    with TemporaryDirectory(prefix="wamkit-") as folder:
        config = Path(folder, "settings.yaml")
        config.write_text(settings.model_dump_json(), "utf-8")
        return run_command([*words, f"--config={config}"])


def run_isolated(work: Callable[[], int | None]) -> bool:
    """Runs `work` in a new process, which prints its own errors, and returns whether it succeeded.

    Raises:
        Interrupted: A stop signal came. It is passed on to the work, which has ended by then.
    """
    # Forking from a server that has imported torch saves seconds for each of a study's hundred commands.
    multiprocessing.set_forkserver_preload(["torch"])
    ended, held_by_child = multiprocessing.Pipe(duplex=False)
    stopped = threading.Event()
    child = None

    def forward_signal() -> None:
        stopped.set()
        if child:
            child.terminate()

    with on_stop_signal(forward_signal):
        child = start_child(_run_work, work, held_by_child, method="forkserver")
        held_by_child.close()
        if stopped.is_set():  # The signal came while the child was starting.
            child.terminate()
        # A signal to the whole group kills the fork server, and `join` alone would then not wait for the child's save.
        wait([ended])
        child.join()
    status = child.exitcode or 0
    if stopped.is_set() or status == INTERRUPTED:
        raise Interrupted
    if status < 0:
        log.error("It %s.", describe_exit(status))
    return status == 0


def _run_work(work: Callable[[], int | None], held: Connection) -> None:
    os.set_inheritable(held.fileno(), False)  # A helper process that lingers must not keep the parent waiting.
    sys.exit(report_errors(work))
