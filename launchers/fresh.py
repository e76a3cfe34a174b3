"""Runs `wam` commands one after another, each in a process of its own, so that none inherits another's memory."""

import multiprocessing
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from wamkit.configs.settings import Settings
from wamkit.configs.signals import INTERRUPTED, on_stop_signal
from wamkit.launchers.cli import main
from wamkit.launchers.local import die_with_parent


def run_fresh(words: Sequence[str], settings: Settings | None = None) -> int:
    """The command's status. A stop signal is passed on, and gives INTERRUPTED however the command ends."""
    if settings:
        with TemporaryDirectory(prefix="wamkit-") as folder:
            (config := Path(folder, "settings.yaml")).write_text(settings.model_dump_json(), "utf-8")
            return run_fresh([*words, f"--config={config}"])
    context, stopped = multiprocessing.get_context("forkserver"), threading.Event()
    context.set_forkserver_preload(["torch"])  # seconds saved for each of a hundred commands
    child = context.Process(target=_child, args=[words])
    child.start()

    def forward() -> None:
        stopped.set()
        child.terminate()

    with on_stop_signal(forward):
        child.join()
    return INTERRUPTED if stopped.is_set() else child.exitcode or 0


def _child(words: Sequence[str]) -> None:
    threading.Thread(target=die_with_parent, daemon=True).start()
    sys.exit(main(words))
