"""Starts child processes that never outlive their parent."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, Literal

import psutil

POLL_SECONDS = 0.2


def start_child(
    target: Callable[..., object], *args: Any, method: Literal["spawn", "forkserver"] = "spawn"
) -> BaseProcess:
    """Calls `target(*args)` in a new process, and returns that process.

    The child is no fork of this process, because neither CUDA nor s3fs survives one. `target` and `args` are pickled,
    so they must come from modules that the child can import.
    """
    context = multiprocessing.get_context(method)
    child = context.Process(target=_run_child, args=(os.getpid(), target, args))  # type: ignore[attr-defined]
    # multiprocessing would run the user's script again in the child, and so start the whole job a second time.
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        child.start()
    finally:
        sys.modules["__main__"] = script
    return child


def _run_child(parent: int, target: Callable[..., object], args: tuple[Any, ...]) -> None:
    exit_with_parent(parent)
    exit_quickly()
    target(*args)


def exit_quickly() -> None:
    """Has this process skip its last garbage collection, which takes about a second once torch is loaded."""
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    gc.freeze()
    if "triton" in sys.modules and sys.stderr is not None:
        # Its bindings end by listing what was not collected, straight to the descriptor. Only `sys.stderr` still shows.
        sys.stderr.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def exit_with_parent(pid: int) -> None:
    """Kills this process once the process `pid` has ended. It returns at once, and watches from a thread.

    After `kill -9` of a launcher, an orphan would otherwise go on writing beside the restarted job.
    """

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def describe_exit(status: int) -> str:
    """Returns how a process with that exit code ended, such as `died of SIGSEGV`."""
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    if status < 0:
        return f"died of {signal.Signals(-status).name}"
    return f"failed with status {status}"
