"""Errors that a user can mend."""

import difflib
from collections.abc import Iterable
from typing import Any


class UserError(Exception):
    """A mistake in the settings or the data, which the user can mend.

    The command line prints the message with no traceback, so the message names both the cause and the remedy.
    """


class CorruptFile(UserError):
    """A stored file could be read, but its content is not what was written."""


class StorageError(OSError):
    """A file system or bucket failed. That says nothing about its content, so it never means that a file is absent."""

    def __str__(self) -> str:
        return str(self.strerror)


class StoreUnavailable(StorageError):
    """A store failed in a way that may pass. The command line exits with status 75, and a Slurm job is requeued."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns the end of a message about an unknown `word`: the nearest of `choices`, or else a list of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"did you mean {by_lower[nearest[0]]}?"
    return f"choose from {format_list(by_lower.values(), 20)}"


def format_list(items: Iterable[object], most: int = 8) -> str:
    """Returns `items` joined by commas for a message. Those after the first `most` are only counted."""
    words = [str(item) for item in items]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def describe_value(value: Any) -> str:
    """Returns an array's type and shape for a message, or the name of any other value's type."""
    return f"{value.dtype} {list(value.shape)}" if type(value).__name__ == "ndarray" else type(value).__name__
