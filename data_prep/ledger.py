"""What is noted beside a source's parts, so that a later run knows which of them still hold."""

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

log = logging.getLogger(__name__)

PLAN = "plan.json"


def _write(out: str, source: shards.Source, name: str, content: dict[str, Any]) -> None:
    with closing(StagingArea(out, source.key)) as stage:
        stage.publish_manifest(f"parts/{source.key}/{name}", "note", content)


def _read(out: str, key: str, name: str) -> dict[str, Any] | None:
    url = storage.join(out, "parts", key, name)
    return storage.read_manifest(url, "note", FORMAT_VERSION) if storage.exists(url) else None


def _remove_part(out: str, source: shards.Source, part: shards.Part) -> None:
    # The manifest first, since it vouches for the tar.
    for path in (part_path(source.key, part), tar_path(source.key, part)):
        storage.remove(storage.join(out, path))


def _claim_path(name: str) -> str:
    return f"parts/claim-{digest(name)}.json"


def check_name(out: str, plan: SourcePlan) -> dict[str, Any] | None:
    """Refuses a source whose name another dataset is being prepared under. Returns the claim on it, if there is one."""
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
    """Until it is committed, no other dataset may write under its name, where their parts could be the same files."""
    mine = {"place": digest(plan.url), "content": plan.source.details["content"]}
    if (claim := check_name(out, plan)) != mine:
        # Of jobs that get here at once one wins, and the others are checked against it.
        with closing(StagingArea(out, plan.source.key)) as stage, suppress(UserError):
            stage.publish_manifest(_claim_path(plan.source.name), "note", mine, exclusive=claim is None)
        check_name(out, plan)


def release_name(out: str, name: str) -> None:
    storage.remove(storage.join(out, _claim_path(name)))


def check_unchanged(out: str, plan: SourcePlan) -> None:
    if (note := _read(out, plan.source.key, PLAN)) and note["stamps"] != plan.stamps:
        raise UserError(f"another job is preparing {plan.source.name} from other files; let that one finish")


def open_source(out: str, plan: SourcePlan) -> None:
    """Notes which files the parts are made from, and withdraws parts that were made from other ones."""
    note = {"source": plan.source.model_dump(mode="json"), "stamps": plan.stamps}
    before = _read(out, plan.source.key, PLAN)
    if before == note:
        return
    if before:
        missing = set(shards.missing_parts(out, plan.source))
        changed = zip(plan.source.parts("windows"), before["stamps"], plan.stamps, strict=True)
        if stale := [part for part, old, new in changed if old != new and part not in missing]:
            log.warning("%s has changed since the last run; finished parts to redo: %d", plan.source.name, len(stale))
        for part in stale:
            _remove_part(out, plan.source, part)
    _write(out, plan.source, PLAN, note)


def unfinished_sources(out: str) -> Iterator[shards.Source]:
    """Those that were begun and not committed."""
    manifest = shards.latest(out)
    committed = {entry.source.key for entry in manifest.sources} if manifest else set()
    for key in storage.list_names(storage.join(out, "parts")):
        if key not in committed and not key.endswith(".json") and (note := _read(out, key, PLAN)):
            yield shards.Source(**note["source"])


def has_windows(out: str, source: shards.Source) -> bool:
    return bool(set(source.parts("windows")) - set(shards.missing_parts(out, source)))


def remove_source(out: str, source: shards.Source) -> None:
    for part in source.parts("windows") + source.parts("text"):
        _remove_part(out, source, part)
    storage.remove(storage.join(out, "parts", source.key))


def note_cut_instructions(out: str, source: shards.Source, part: int, count: int) -> None:
    if count:
        _write(out, source, f"cut-{part:06d}.json", {"count": count})


def count_cut_instructions(out: str, source: shards.Source) -> int:
    names = [name for name in storage.list_names(storage.join(out, "parts", source.key)) if name.startswith("cut-")]
    return sum(note["count"] for name in names if (note := _read(out, source.key, name)))
