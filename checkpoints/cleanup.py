"""Removes checkpoints, or sets them aside. Only the job that has a run's folder to itself may do either.

Nothing is removed merely because its manifest was not found: a later checkpoint must be committed, or the run's own
record must say that the save never ended.
"""

import itertools
import logging

from wamkit.checkpoints.store import MANIFEST, begun_steps, checkpoint_url, committed_steps, saved_step
from wamkit.configs.system import storage

log = logging.getLogger(__name__)


def prune(run_dir: str, keep: int) -> None:
    """Removes all but the last `keep` committed checkpoints, and any unfinished save that is older than the last."""
    kept = committed_steps(run_dir)[-keep:]
    for step in begun_steps(run_dir):
        if kept and step < kept[-1] and step not in kept:
            _remove(checkpoint_url(run_dir, step))


def discard_unfinished(run_dir: str) -> None:
    """Removes what a killed or failed job left of a save, or of a checkpoint that it was removing."""
    committed = committed_steps(run_dir)
    saved = saved_step(run_dir)
    for step in begun_steps(run_dir):
        if step not in committed and (step > saved or step < max(committed, default=0)):
            _remove(checkpoint_url(run_dir, step))


def set_aside_after(run_dir: str, step: int) -> None:
    """Renames the checkpoints after `step`. They are damaged, so the run resumes from `step` instead."""
    later_steps = [begun for begun in begun_steps(run_dir) if begun > step]
    for later in later_steps:
        url = checkpoint_url(run_dir, later)
        parent, _, name = url.rpartition("/")
        taken = storage.list_names(parent)
        candidates = (f"damaged-{number}-{name}" for number in itertools.count(1))
        free = next(candidate for candidate in candidates if candidate not in taken)
        storage.move_folder(url, storage.join(parent, free))
        log.warning("The damaged checkpoint %s is kept as %s.", url, free)


def _remove(url: str) -> None:
    # The manifest goes first, so that a half-removed checkpoint does not look whole.
    # A manifest behind a link belongs to another run, and stays.
    if not storage.is_link(url):
        storage.remove(storage.join(url, MANIFEST))
    storage.remove(url)
