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
    """Removes all but the last `keep` committed checkpoints, and saves before the last that were cut short."""
    kept = committed_steps(run_dir)[-keep:]
    for step in begun_steps(run_dir):
        if kept and step < kept[-1] and step not in kept:
            _remove(checkpoint_url(run_dir, step))


def discard_unfinished(run_dir: str) -> None:
    """Removes what a killed or failed job left of a save, or of a checkpoint that it was removing."""
    committed, saved = committed_steps(run_dir), saved_step(run_dir)
    for step in begun_steps(run_dir):
        if step not in committed and (step > saved or step < max(committed, default=0)):
            _remove(checkpoint_url(run_dir, step))


def set_aside_after(run_dir: str, step: int) -> None:
    """Renames the checkpoints after `step`, from which the run goes on because they are damaged."""
    for later in [later for later in begun_steps(run_dir) if later > step]:
        url = checkpoint_url(run_dir, later)
        parent, _, name = url.rpartition("/")
        taken = storage.list_names(parent)
        free = next(new for number in itertools.count(1) if (new := f"damaged-{number}-{name}") not in taken)
        storage.move_folder(url, storage.join(parent, free))
        log.warning("The damaged checkpoint %s is kept as %s.", url, free)


def _remove(url: str) -> None:
    # The manifest goes first, so that a half-removed checkpoint does not look whole.
    # Behind a link, it is another run's.
    if not storage.is_link(url):
        storage.remove(storage.join(url, MANIFEST))
    storage.remove(url)
