"""Turns the end of some work into a message and an exit status."""

import logging
import os
import select
import signal
import sys
from collections.abc import Callable

from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system.signals import INTERRUPTED, Interrupted


def _print_error(text: str) -> None:
    print(f"wam: {text}", file=sys.stderr)


def report_errors(work: Callable[[], int | None], report: Callable[[str], None] = _print_error) -> int:
    """Runs `work` with logging on, and returns the exit status for this process.

    Args:
        work: It may return an exit status of its own.
        report: Receives the message of a user's mistake or a failed store, which need no traceback.
    """
    from botocore.exceptions import BotoCoreError  # no keys, or no way to the server

    logger = _start_logging()
    try:
        status = work() or 0
        sys.stdout.flush()
        return status
    except (UserError, OSError, BotoCoreError) as error:
        if isinstance(error, BrokenPipeError) and _has_no_reader(sys.stdout.fileno()):
            # This happens after `| head`. Python flushes once more as it exits, and would complain then.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        report(f"S3: {error}" if isinstance(error, BotoCoreError) else str(error))
        return INTERRUPTED if isinstance(error, StoreUnavailable) else 1
    except Interrupted as interruption:
        if message := str(interruption):
            logger.warning("%s", message)
        return INTERRUPTED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _start_logging() -> logging.Logger:
    logger = logging.getLogger("wamkit")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    # Where torchao is installed diffusers imports it, and it warns of extensions that we do not use.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_is_error)
    return logger


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _has_no_reader(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLERR)
    return bool(poll.poll(0))
