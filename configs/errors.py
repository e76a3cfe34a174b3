"""Errors that a user can mend."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in settings or data. The command line prints the message alone, so it names cause and remedy."""


class CorruptFile(UserError):
    """A stored file was read, and is not what was written."""


class StorageError(OSError):
    """A store failed, which says nothing about what it holds. So this is no UserError, and never means "absent"."""

    def __str__(self) -> str:
        return str(self.strerror)


class StoreUnavailable(StorageError):
    """The failure may pass. The command line exits with status 75, on which a Slurm job is requeued."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: its nearest right spelling, or else what there is."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"did you mean {by_lower[nearest[0]]}?"
    return f"choose from {format_list(by_lower.values(), 20)}"


def format_list(items: Iterable[object], most: int = 8) -> str:
    """A list for a message, cut short when it is long."""
    words = [str(item) for item in items]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more
