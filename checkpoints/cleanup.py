"""Removes checkpoints, or sets them aside. Only the job that has a run's folder to itself may do either.

Nothing is removed merely because its manifest was not found: a later checkpoint must be committed, or the run's own
record must say that the save never ended.
"""

import itertools
import logging

from wamkit.checkpoints.store import MANIFEST, MILESTONES, RUN, begun_steps, checkpoint_url, committed_steps, saved_step
from wamkit.configs.errors import UserError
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
    for step in set(begun_steps(run_dir, MILESTONES)) - set(committed_steps(run_dir, MILESTONES)):
        if step > saved:  # A milestone is committed before any checkpoint of its own step or a later one.
            _remove(checkpoint_url(run_dir, step, MILESTONES))


def set_aside_after(run_dir: str, step: int) -> None:
    """Renames the checkpoints after `step`, which are damaged, and the milestones whose steps the run will repeat."""
    for later in begun_steps(run_dir):
        if later > step:
            url = checkpoint_url(run_dir, later)
            log.warning("The damaged checkpoint %s is kept as %s.", url, _rename(url, "damaged"))
    for later in begun_steps(run_dir, MILESTONES):
        if later > step:
            url = checkpoint_url(run_dir, later, MILESTONES)
            log.warning("The run will repeat step %d, so its milestone is kept as %s.", later, _rename(url, "earlier"))


def _rename(url: str, label: str) -> str:
    parent, _, name = url.rpartition("/")
    taken = storage.list_names(parent)
    candidates = (f"{label}-{number}-{name}" for number in itertools.count(1))
    free = next(candidate for candidate in candidates if candidate not in taken)
    storage.move_folder(url, storage.join(parent, free))
    return free


def refuse_shared_checkpoints(run_dir: str, home: str | None) -> None:
    """Refuses a `checkpoints` folder that links to another run's. `home` is the `Run.home` of its last checkpoint."""
    own = storage.join(run_dir, "checkpoints")
    if not storage.is_link(own):
        return
    target = storage.resolved(own)
    for other in {target.rpartition("/")[0], home or run_dir}:
        is_other_run = storage.resolved(other) != storage.resolved(run_dir) and storage.is_local(other)
        if is_other_run and storage.resolved(f"{other}/checkpoints") == target and storage.exists(f"{other}/{RUN}"):
            raise UserError(
                f"{own} leads to the checkpoints of {other}, which this run would replace; "
                "put a folder in place of that link, and link one checkpoint into it"
            )


def _remove(url: str) -> None:
    # The manifest goes first, so that a half-removed checkpoint does not look whole.
    # A manifest behind a link belongs to another run, and stays.
    if not storage.is_link(url):
        storage.remove(storage.join(url, MANIFEST))
    storage.remove(url)
