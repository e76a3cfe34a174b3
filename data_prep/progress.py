"""Keeps notes beside a source's parts, from which a later `wam prepare` knows which parts are still valid."""

import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.data_prep import shards
from wamkit.data_prep.parts import SourcePlan
from wamkit.data_prep.shards.layout import FORMAT_VERSION, digest, part_path, tar_path
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.data_prep.shards.versions import newest

log = logging.getLogger(__name__)

PLAN_FILE = "plan.json"


def _write_note(out: str, source: shards.Source, name: str, content: dict[str, Any]) -> None:
    with closing(StagingArea(out, source.key)) as stage:
        stage.publish_manifest(f"parts/{source.key}/{name}", "note", content)


def _read_note(out: str, key: str, name: str) -> dict[str, Any] | None:
    url = storage.join(out, "parts", key, name)
    return storage.read_manifest(url, "note", FORMAT_VERSION) if storage.exists(url) else None


def _remove_part(out: str, source: shards.Source, part: shards.Part) -> None:
    # The marker goes first, since it vouches for the tar.
    for path in (part_path(source.key, part), tar_path(source.key, part)):
        storage.remove(storage.join(out, path))


def _claim_path(name: str) -> str:
    return f"parts/claim-{digest(name)}.json"


def check_name(out: str, plan: SourcePlan) -> dict[str, Any] | None:
    """Refuses `plan` if another dataset is being prepared into `out` under its name. Returns any claim on it."""
    url = storage.join(out, _claim_path(plan.source.name))
    if not storage.exists(url):
        return None
    claim = storage.read_manifest(url, "note", FORMAT_VERSION)
    # The same dataset may have been mended, or moved.
    if claim["place"] != digest(plan.url) and claim["content"] != plan.source.details["content"]:
        raise UserError(
            f"another dataset than {plan.url} is being prepared into {out} as {plan.source.name}, or was left "
            "unfinished there; use another folder for the shards or, only if the two share no episode, another "
            "prepare.name"
        )
    return claim


def claim_name(out: str, plan: SourcePlan) -> None:
    """Reserves the name of `plan` in `out` until the commit. Another dataset's parts could be the same files."""
    our_claim = {"place": digest(plan.url), "content": plan.source.details["content"]}
    claim = check_name(out, plan)
    if claim != our_claim:
        # If several jobs get here at once, one wins, and the others are checked against it.
        with closing(StagingArea(out, plan.source.key)) as stage, suppress(UserError):
            stage.publish_manifest(_claim_path(plan.source.name), "note", our_claim, exclusive=claim is None)
        check_name(out, plan)


def release_name(out: str, name: str) -> None:
    """Removes the claim on the source `name` in `out`."""
    storage.remove(storage.join(out, _claim_path(name)))


def check_unchanged(out: str, plan: SourcePlan) -> None:
    """Refuses to go on if another job has since begun the source of `plan` from other files."""
    note = _read_note(out, plan.source.key, PLAN_FILE)
    if note and note["stamps"] != plan.stamps:
        raise UserError(f"another job is preparing {plan.source.name} from other files; let that one finish")


def open_source(out: str, plan: SourcePlan) -> None:
    """Notes in `out` which files the parts of `plan` are made from, and removes parts made from other ones."""
    note = {"source": plan.source.model_dump(mode="json"), "stamps": plan.stamps}
    old_note = _read_note(out, plan.source.key, PLAN_FILE)
    if old_note == note:
        return
    if old_note:
        missing = set(shards.missing_parts(out, plan.source))
        changed = zip(plan.source.parts("windows"), old_note["stamps"], plan.stamps, strict=True)
        if stale := [part for part, old, new in changed if old != new and part not in missing]:
            log.warning("%s has changed since the last run; finished parts to redo: %d", plan.source.name, len(stale))
        for part in stale:
            _remove_part(out, plan.source, part)
    _write_note(out, plan.source, PLAN_FILE, note)


def unfinished_sources(out: str) -> Iterator[shards.Source]:
    """Yields the sources that were begun in `out` and are in no version of its manifest."""
    manifest = newest(out)
    sources = [entry.source for entry in manifest.sources] if manifest else []
    committed = {key for source in sources for key in (source.key, *source.earlier_keys)}
    for key in storage.list_names(storage.join(out, "parts")):
        if key in committed or key.endswith(".json"):
            continue
        if note := _read_note(out, key, PLAN_FILE):
            yield shards.Source(**note["source"])


def has_windows(out: str, source: shards.Source) -> bool:
    """Returns whether any window part of `source` is finished in `out`."""
    return bool(set(source.parts("windows")) - set(shards.missing_parts(out, source)))


def remove_source(out: str, source: shards.Source) -> None:
    """Removes all parts and notes of the uncommitted `source` from `out`."""
    for part in source.parts("windows") + source.parts("text"):
        _remove_part(out, source, part)
    storage.remove(storage.join(out, "parts", source.key))


def note_cut_instructions(out: str, source: shards.Source, part: int, count: int) -> None:
    """Records that `count` instructions in that text `part` of `source` were too long, and were cut."""
    if count:
        _write_note(out, source, f"cut-{part:06d}.json", {"count": count})


def count_cut_instructions(out: str, source: shards.Source) -> int:
    """Returns how many instructions of `source` were cut, in all of its parts."""
    names = [name for name in storage.list_names(storage.join(out, "parts", source.key)) if name.startswith("cut-")]
    notes = [_read_note(out, source.key, name) for name in names]
    return sum(note["count"] for note in notes if note)
