"""How work is asked to stop, and how it says that it did."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Slurm sends SIGUSR2 before a time limit (as our job scripts ask it to) and SIGTERM on preemption.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
INTERRUPTED = 75  # the exit status of work that stopped in good order and can go on (EX_TEMPFAIL)


@contextmanager
def on_stop_signal(handler: Callable[[], None]) -> Iterator[None]:
    """Calls `handler`, rather than dying, when a stop signal arrives during the block. A second Ctrl-C kills."""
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
