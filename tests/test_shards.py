"""The shard format: what is written is what is read, whatever happened to the job that wrote it."""

import json
import tarfile
import tempfile

import numpy as np
import pytest
import safetensors.torch
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from made_shards import INPUTS, add_source, embedding, plan, window, write_stretch, write_text

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.data_prep import shards
from wamkit.data_prep.shards import EpisodeRecord, Part, ShardSet, WindowWriter, moments
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.data_prep.shards.verify import find_damage

EPISODES = [("öffne", 5), ("关上", 40), ("öffne", 1), ("push", 7), ("push", 3)]


def files(url):
    fs, root = storage.locate(str(url))
    return {path.removeprefix(root): fs.cat_file(path) for path in fs.find(root)}


def same(got, want):
    return got.keys() == want.keys() and all(
        torch.equal(got[k], want[k]) and got[k].dtype == want[k].dtype for k in got
    )


def test_the_index_and_stock_webdataset_give_back_what_was_written(tmp_path):
    add_source(tmp_path, "demos.v2", EPISODES, mark=1)
    stored, tasks = ShardSet(str(tmp_path)), ["öffne", "关上", "push"]
    tars = [str(path) for path in (tmp_path / "shards").rglob("*") if path.is_file()]
    samples = list(webdataset.WebDataset(tars, shardshuffle=False))
    by_place = {(label["episode"], label["frame"]): (label, s) for s in samples if (label := json.loads(s["json"]))}
    places = [(episode, frame) for episode, (_, frames) in enumerate(EPISODES) for frame in range(frames)]
    assert len(samples) == len(places) == stored.manifest.sources[0].windows
    for row, (episode, frame) in enumerate(places):
        task, frames = EPISODES[episode]
        label, sample = by_place[episode, frame]
        assert label == {"source": "demos.v2", "episode": episode, "frame": frame, "instruction": task}
        assert stored.label(0, row) == label
        assert same(stored.window(0, row), window(1, episode, frame, frames))
        assert sample["safetensors"] == safetensors.torch.save(window(1, episode, frame, frames))
        assert torch.equal(stored.text(0, stored.indexes[0].windows[row]["text"]), embedding(1, tasks.index(task)))
    assert len({path.split("/")[-2] for path in tars}) > 1, "keys are spread over prefixes"


def test_the_bytes_are_the_same_on_disk_and_on_s3(tmp_path, s3):
    add_source(tmp_path, "demos", EPISODES)
    add_source(s3, "demos", EPISODES)
    assert files(tmp_path) == files(s3)


@pytest.mark.parametrize("dies_at", range(15))
def test_a_job_that_dies_at_any_write_and_is_run_again_leaves_the_same_files(tmp_path, monkeypatch, dies_at):
    add_source(tmp_path / "clean", "demos", EPISODES)
    publish, count = StagingArea.publish, iter(range(100))

    def dying(*args):
        if next(count) == dies_at:
            raise KeyboardInterrupt
        publish(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StagingArea, "publish", dying)
        patch.setattr(StagingArea, "close", lambda _: None)  # a killed process does not tidy up
        add_source(tmp_path / "out", "demos", EPISODES)
    assert shards.latest(str(tmp_path / "out")) is None
    add_source(tmp_path / "out", "demos", EPISODES)
    assert files(tmp_path / "out") == files(tmp_path / "clean")


def test_a_killed_upload_is_cleared_away_and_one_to_other_shards_is_not(tmp_path, s3, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    add_source(f"{s3}/first", "demos", EPISODES)
    key = shards.latest(f"{s3}/first").sources[0].source.key
    killed, working = StagingArea(f"{s3}/out/", key), StagingArea(f"{s3}/other", key)
    (killed.folder / "tar").write_text("half")
    add_source(f"{s3}/out", "demos", EPISODES)
    assert list(tmp_path.iterdir()) == [working.folder]


def test_only_finished_parts_count(tmp_path):
    url, source = str(tmp_path), plan("demos", 3)
    shards.claim(url, {})
    write_text(url, source, ["a"])
    with WindowWriter(url, source, 1) as part:
        write_stretch(part, EpisodeRecord(1, "1", "a"), 4)
        upload = part.close()
    with pytest.raises(ZeroDivisionError), WindowWriter(url, source, 2) as part:
        write_stretch(part, EpisodeRecord(2, "2", "a"), 4)
        raise ZeroDivisionError
    assert len(shards.missing_parts(url, source)) == 3
    upload()
    assert shards.missing_parts(url, source) == [Part("windows", 0), Part("windows", 2)]
    with pytest.raises(UserError, match="2 parts of demos are not finished"):
        shards.commit(url, INPUTS, [source])
    with pytest.raises(UserError, match="not finished; run the same `wam prepare` again"):
        ShardSet(url)


def test_adding_a_source_changes_nothing_that_is_there(tmp_path):
    add_source(tmp_path, "clips", EPISODES[:2], actions=False, state=False)
    before = files(tmp_path)
    assert add_source(tmp_path, "demos", EPISODES, mark=1).version == 2
    assert add_source(tmp_path, "more clips", EPISODES, actions=False).inputs == INPUTS
    after = files(tmp_path)
    assert [path for path in before if before[path] != after[path]] == ["/manifest.json"]
    old = ShardSet(str(tmp_path), 1)
    assert [entry.source.name for entry in old.manifest.sources] == ["clips"] and old.manifest.inputs.action_dim == 0
    assert same(old.window(0, 6), window(0, 1, 1, 40, actions=False, state=False))
    assert shards.commit(str(tmp_path), INPUTS, []).version == 3 and files(tmp_path) == after
    with pytest.raises(UserError, match="no version 4"):
        ShardSet(str(tmp_path), 4)


def test_stretches_are_joined_and_a_skipped_episode_leaves_the_index(tmp_path):
    url, source = str(tmp_path), plan("demos", 4)
    long, bad, short = EpisodeRecord(0, "long", "a"), EpisodeRecord(3, "bad", "b"), EpisodeRecord(7, "short", "a")
    shards.claim(url, {})
    write_text(url, source, ["a"])
    stretches = [[(long, 10, range(6))], [(long, 10, range(6, 10)), (bad, 9, range(4))], [(bad, 9, range(4, 6))]]
    for number, entries in enumerate([*stretches, [(short, 2, None)]]):
        with WindowWriter(url, source, number) as part:
            for entry in entries:
                write_stretch(part, *entry)
            if number == 2:
                part.skip(bad, "cut short")
            part.close()()
    (entry,) = shards.commit(url, INPUTS, [source]).sources
    assert (entry.episodes, entry.windows, entry.frames) == (2, 12, 12)
    assert [skipped.model_dump() for skipped in entry.skipped] == [{"episode": 3, "name": "bad", "cause": "cut short"}]
    stored = ShardSet(url)
    index = stored.indexes[0]
    assert index.windows[["episode", "frame"]].tolist() == [*((0, frame) for frame in range(10)), (7, 0), (7, 1)]
    assert (index.lists["episodes"], index.tasks(), index.tasks(4)) == (["long", "short"], ["a", "a"], ["0", "1"])
    assert moments.statistics([index.episodes["action"][:1]], 3).std[2] == pytest.approx(np.arange(10).std())
    assert find_damage(stored) == []


def test_a_skip_takes_back_the_windows_just_written(tmp_path):
    with WindowWriter(str(tmp_path), plan("demos", 1), 0) as part:
        write_stretch(part, EpisodeRecord(0, "0", "a"), 1)
        write_stretch(part, EpisodeRecord(1, "1", "a"), 9)
        part.skip(EpisodeRecord(1, "1", "a"), "cut short")
        write_stretch(part, EpisodeRecord(2, "2", "a"), 1)
        part.close()()
    with tarfile.open(next(tmp_path.glob("shards/*/*.tar"))) as tar:
        assert [json.load(tar.extractfile(m))["episode"] for m in tar if m.name.endswith(".json")] == [0, 2]


@settings(deadline=None, derandomize=True, max_examples=40)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(sum), st.integers(0, 99))
def test_merged_statistics_are_those_of_all_frames(lengths, seed):
    values = np.random.default_rng(seed).normal([1e6, 0, 0.1], [1e-2, 5, 0], (sum(lengths), 3))
    rows = np.array([moments.measure(piece) for piece in np.split(values, np.cumsum(lengths)[:-1])])
    merged = moments.statistics([rows], 3)
    assert (merged.min, merged.max) == (tuple(values.min(0)), tuple(values.max(0)))
    np.testing.assert_allclose([merged.mean[:2], merged.std[:2]], [values.mean(0)[:2], values.std(0)[:2]], rtol=1e-6)
    assert (merged.mean[2], merged.std[2]) == (0.1, 0)


def test_other_settings_content_and_sizes_are_refused(tmp_path):
    url = str(tmp_path)
    shards.claim(url, {"encoders": "a typo"})  # binds no one, since nothing was encoded
    add_source(url, "demos", EPISODES)
    before = files(url)
    with pytest.raises(UserError, match="encoders: tiny there, wan now"):
        shards.claim(url, {"encoders": "wan"})
    with pytest.raises(UserError, match="already holds a source named demos"):
        shards.commit(url, INPUTS, [plan("demos", 3).model_copy(update={"fingerprint": "edited"})])
    assert files(url) == before
    other = plan("other", 1)
    write_text(url, other, ["a"])
    with WindowWriter(url, other, 0) as part:
        write_stretch(part, EpisodeRecord(0, "0", "a"), 1)
        part.close()()
    with pytest.raises(UserError, match="action_dim: 3 there, 7 now"):
        shards.commit(url, INPUTS.model_copy(update={"action_dim": 7}), [other])


@pytest.mark.parametrize("name", ["manifest.json", "settings.json", "shards"])
def test_a_users_own_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=name):
        shards.claim(str(tmp_path), {})
    assert files(tmp_path) == {f"/{name}": b"{}"}


def test_a_newer_format_is_refused(tmp_path):
    add_source(tmp_path, "demos", EPISODES[:1])
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 3}))
    with pytest.raises(UserError, match="upgrade wamkit"):
        ShardSet(str(tmp_path))
