"""Opens an output for some settings, and commits sources to it as new versions of its manifest."""

import json
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import Inputs
from wamkit.configs.system import storage
from wamkit.data_prep.markers import MANIFEST, SETTINGS
from wamkit.data_prep.shards.gather import gather
from wamkit.data_prep.shards.layout import (
    FORMAT_VERSION,
    ShardManifest,
    Source,
    StoredSource,
    latest,
    read_version,
    version_path,
)
from wamkit.data_prep.shards.staging import StagingArea, clear_stages
from wamkit.data_prep.shards.writer import missing_parts

# A later source may fill in these fields of `Inputs`.
FROM_SOURCES = {"action_dim", "state_dim", "action_names", "state_names"}

Review = Callable[[StagingArea, Sequence[StoredSource], StoredSource], StoredSource]


def check_claim(url: str, settings: dict[str, Any]) -> None:
    """Refuses an output `url` that was begun with other `settings`, or by another program. It writes nothing."""
    names = set(storage.list_names(url))
    # Until something is encoded, a first attempt with wrong settings binds no one.
    if taken := names & {MANIFEST, "index", "parts", "shards", "text", "versions"}:
        if SETTINGS not in names:
            raise UserError(
                f"{url} holds {format_list(sorted(taken))} that `wam prepare` did not make; "
                "use another folder for the shards"
            )
        _refuse_changes(url, _claimed_settings(url), json.loads(json.dumps(settings)))
    elif SETTINGS in names:
        _claimed_settings(url)  # refuses a file of that name that is the user's own


def claim(url: str, settings: dict[str, Any]) -> None:
    """Records at `url` the `settings` that all of its sources share."""
    check_claim(url, settings)
    exists = storage.exists(storage.join(url, SETTINGS))
    wanted = json.loads(json.dumps(settings))
    if not exists or _claimed_settings(url) != wanted:
        # The jobs of an array all get here at once, with the same settings.
        with closing(StagingArea(url, "settings")) as stage, suppress(UserError):
            stage.publish_manifest(SETTINGS, "settings", {"settings": settings}, not exists)
        _refuse_changes(url, _claimed_settings(url), wanted)


def commit(url: str, inputs: Inputs, sources: Sequence[Source], review: Review | None = None) -> ShardManifest:
    """Adds sources to a shard set as a new version, and returns the manifest. A second call changes nothing.

    A source that has changed takes the place of its earlier version, whose files stay.

    Args:
        url: The shard set.
        inputs: The model inputs that the sources hold.
        sources: The sources. Those that are new must have all their parts finished.
        review: It is called for each new source with the staging area, the other sources, and its entry. It
            returns the entry to store, or raises to refuse it.
    """
    with closing(StagingArea(url, sources[-1].key if sources else "commit")) as stage:
        before = newest(url)
        new = [source for source in sources if not is_in(before, url, source)]
        for source in new:
            if missing := missing_parts(url, source):
                raise UserError(f"{len(missing)} parts of {source.name} are not finished; run `wam prepare` again")
        gathered = [gather(stage, source) for source in new]
        # It is read again, because gathering takes a while, and another job may have added its own source meanwhile.
        manifest = newest(url)
        if added := [entry for entry in gathered if not is_in(manifest, url, entry.source)]:
            inputs = _merge_inputs(url, manifest.inputs, inputs) if manifest else inputs
            entries = {stored.source.name: stored for stored in manifest.sources} if manifest else {}
            # An episode may have moved between two sources that both changed, so their old versions do not count.
            waiting = {entry.source.name for entry in added}
            for entry in added:
                others = [stored for name, stored in entries.items() if name not in waiting]
                entries[entry.source.name] = review(stage, others, entry) if review else entry
                waiting.remove(entry.source.name)
            version = manifest.version + 1 if manifest else 1
            manifest = ShardManifest(
                version=version, inputs=inputs, settings=_claimed_settings(url), sources=tuple(entries.values())
            )
            stage.publish_manifest(version_path(version), "shards", manifest.model_dump(), exclusive=True)
        assert manifest is not None, "there is no source to commit"
        update_latest(stage)
    clear_stages(url, ["settings", "commit", *(source.key for source in sources)])
    return manifest


def newest(url: str) -> ShardManifest | None:
    """Returns the highest version at `url`, or None. A killed job may have left manifest.json one version behind."""
    names = [name.removesuffix(".json") for name in storage.list_names(storage.join(url, "versions"))]
    versions = [int(name) for name in names if name.isdigit()]
    return read_version(url, max(versions)) if versions else None


def is_in(manifest: ShardManifest | None, url: str, source: Source) -> bool:
    """Returns whether the `manifest` of `url` holds `source`, and refuses a source whose name another has taken."""
    if manifest is None:
        return False
    for stored in manifest.sources:
        if stored.source.name == source.name:
            if source.earlier_keys[-1:] == [stored.source.key]:
                return False
            contents = {each.details.get("content") for each in (stored.source, source)}
            if stored.source.fingerprint != source.fingerprint or len(contents) > 1:
                if source.earlier_keys or stored.source.earlier_keys:
                    raise UserError(f"another job has just changed {source.name} in {url}; run `wam prepare` again")
                raise UserError(
                    f"{url} already holds a source named {source.name}, with other content or settings; use another "
                    "folder for the shards or, only if the two share no episode, another prepare.name"
                )
            return True
    return False


def update_latest(stage: StagingArea) -> None:
    """Makes manifest.json a copy of the newest version."""
    # It is compared again after each write, or a slower job could leave its older version there.
    manifest = newest(stage.url)
    while manifest and manifest != latest(stage.url):
        stage.publish_manifest(MANIFEST, "shards", manifest.model_dump())
        manifest = newest(stage.url)


def _claimed_settings(url: str) -> dict[str, Any]:
    return dict(storage.read_manifest(storage.join(url, SETTINGS), "settings", FORMAT_VERSION)["settings"])


def _merge_inputs(url: str, old: Inputs, new: Inputs) -> Inputs:
    """Returns the inputs of both. Demos and video may come in any order, so an empty size or name gives way."""
    old = old.model_copy(update={name: getattr(old, name) or getattr(new, name) for name in FROM_SOURCES})
    new = new.model_copy(update={name: getattr(new, name) or getattr(old, name) for name in FROM_SOURCES})
    _refuse_changes(url, old.model_dump(), new.model_dump())
    return new


def _refuse_changes(url: str, old: dict[str, Any], new: dict[str, Any]) -> None:
    # A field of `Inputs` that has its default may be left out.
    defaults = {name: Inputs.model_fields[name].default for name in Inputs.OPTIONAL}
    old = defaults | old
    new = defaults | new
    changes = [
        f"\n  {key}: {old.get(key)} there, {new.get(key)} now" for key in old | new if old.get(key) != new.get(key)
    ]
    if changes:
        raise UserError(
            f"{url} was prepared with other settings; use those, or another folder for the shards:{''.join(changes)}"
        )
