"""How work is asked to stop, and how it says that it has stopped."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Slurm sends SIGUSR2 before a time limit (as our job scripts ask it to) and SIGTERM on preemption.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
INTERRUPTED = 75  # the exit status of work that stopped in good order and can go on (EX_TEMPFAIL)


class Interrupted(KeyboardInterrupt):
    """Work was stopped by Ctrl-C or a signal, and has saved its progress. The same call goes on from there.

    It is no `Exception`, so that a script does not take half-finished work for a failure that it may ignore.
    """


@contextmanager
def on_stop_signal(handler: Callable[[], None]) -> Iterator[None]:
    """Calls `handler`, rather than dying, when a stop signal arrives during the block. A second Ctrl-C kills.

    Python gives signals to the main thread alone, so in any other thread this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handling = threading.Lock()

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        # Slurm and our own launcher both signal a rank, microseconds apart, and the second can interrupt the first's
        # handler. Inside `Event.set` it would wait for ever for the lock that the first holds.
        if handling.acquire(blocking=False):
            try:
                handler()
            finally:
                handling.release()

    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes a stop signal raise `Interrupted` at once, for work that may be dropped at any point."""

    def interrupt() -> None:
        raise Interrupted

    with on_stop_signal(interrupt):
        yield
