"""Readers that other packages add."""

import io
import shutil
from importlib.metadata import EntryPoint

import numpy as np
import pytest
from made_sources import assert_shows, colour, plain, run, stored_files, windows
from npz_reader import NpzReader
from support import DATA, ROOT

from wamkit.configs import extensions
from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.system import storage
from wamkit.data_prep.shards import is_shard_set
from wamkit.data_prep.sources import SourceFolder, describe_source, find_sources
from wamkit.pipeline.inference import replay

CHOSEN = "prepare.reader=npz_reader:NpzReader"
FRAMES = 12


def write_demos(url, texts=("push", "pull")):
    for episode, text in enumerate(texts):
        images = np.stack([plain(colour(episode, frame)) for frame in range(FRAMES)])
        actions = np.stack([np.full(FRAMES, episode), np.arange(FRAMES)], 1).astype(np.float64)
        file = io.BytesIO()
        np.savez(file, images=images, actions=actions, states=actions[:, 1:], instruction=text)
        storage.write_bytes(f"{url}/{episode}.npz", file.getvalue())
    return url


@pytest.fixture
def demos(tmp_path):
    return write_demos(tmp_path / "demos")


@pytest.fixture
def install(monkeypatch):
    installed = extensions._installed

    def add(**readers):
        points = tuple(EntryPoint(name, target, "wamkit.readers") for name, target in readers.items())
        monkeypatch.setattr(extensions, "_installed", lambda group: installed(group) + points)

    return add


def assert_holds_the_demos(shard_set):
    found = windows(shard_set)
    assert [(w["episode"], w["frame"]) for w in found] == [(e, f) for e in range(2) for f in range(FRAMES)]
    for window in found:
        assert window["instruction"] == ["push", "pull"][window["episode"]]
        assert window["actions"][0].tolist() == [window["episode"], window["frame"]]
        assert_shows(window, [colour(window["episode"], frame) for frame in range(FRAMES)])


def test_an_installed_reader_is_recognised_and_the_shards_never_need_it(demos, tmp_path, install, monkeypatch):
    out = tmp_path / "out"
    assert not is_shard_set(str(demos))
    assert_holds_the_demos(run(demos, tmp_path / "chosen", CHOSEN, "prepare.part_windows=12", "launch.processes=2"))
    install(npz="npz_reader:NpzReader")
    run(demos, out, "prepare.part_windows=12")
    assert is_shard_set(str(out))
    assert stored_files(out) == stored_files(tmp_path / "chosen")
    assert not any(b"npz_reader" in data or b"NpzReader" in data for data in stored_files(out).values())
    monkeypatch.undo()
    (clip, *_) = sorted((DATA / "colours_v21").rglob("*.mp4"))
    assert run(clip, out).manifest.version == 2


def test_the_docs_show_the_reader_that_is_tested():
    example = (ROOT / "docs/extending/readers.md").read_text().split("```python")[1].split("```")[0]
    assert example in (ROOT / "tests/npz_reader.py").read_text()


def test_it_reads_from_s3(s3, tmp_path):
    assert_holds_the_demos(run(write_demos(f"{s3}/demos"), tmp_path / "out", CHOSEN))


def test_inspect_and_replay_use_it(demos):
    settings = PrepareSettings(reader="npz_reader:NpzReader")
    found = describe_source(str(demos), settings, verify=True)
    assert [found[key] for key in ("episodes", "action_dim", "state_dim", "instructions")] == [2, 2, 1, 2]
    assert found["problems"] == []

    def act(images, state, instruction, seed):
        assert (images["front"] == colour(1, seed)).all()
        return np.zeros((32, 2))

    policy = replay.ReplayPolicy(act, ["front"], 10, 2, 1, 32)
    result = replay.replay(policy, replay.RecordedEpisode(policy, str(demos), settings, 1), 4)
    assert result.recorded[:, 1].tolist() == list(range(FRAMES))


def test_source_settings_apply_to_it(tmp_path):
    demos = write_demos(tmp_path / "demos", ["push", ""])
    found = windows(run(demos, tmp_path / "out", CHOSEN, "prepare.instruction=wave", "prepare.action=none"))
    assert {window["instruction"] for window in found} == {"push", "wave"}
    assert not any("actions" in window for window in found)
    with pytest.raises(UserError, match="offers no choice of columns"):
        run(demos, tmp_path / "other", CHOSEN, "prepare.state=joints")


def test_a_reader_is_chosen_for_one_source_by_name_or_url(tmp_path):
    write_demos(tmp_path / "all/arrays")
    shutil.copytree(DATA / "colours_v21", tmp_path / "all/tables")
    for key in ("arrays", str(tmp_path / "all/arrays")):
        settings = PrepareSettings(sources={key: {"reader": "npz_reader:NpzReader"}})
        for urls in ([tmp_path / "all"], [tmp_path / "all/arrays", tmp_path / "all/tables"]):
            found = find_sources(list(map(str, urls)), settings)
            assert [(d.name, d.reader_class.__name__) for d in found] == [
                ("arrays", "NpzReader"),
                ("tables", "LeRobotReader"),
            ]


def test_readers_that_find_nothing_or_the_same_are_refused(demos, tmp_path, install):
    with pytest.raises(UserError, match=r"reader=hdf5 finds no dataset in .* which holds 0.npz"):
        find_sources([str(demos)], PrepareSettings(reader="hdf5"))
    install(npz="npz_reader:NpzReader", rival="npz_reader:Rival")
    with pytest.raises(UserError, match=r"readers npz and rival both claim .*\.npz; choose one"):
        find_sources([str(demos)], PrepareSettings())
    assert find_sources([str(demos)], PrepareSettings(reader="npz"))[0].reader_class is NpzReader
    install(npz="npz_reader:NpzReader")
    mixed = write_demos(shutil.copytree(DATA / "colours_v21", tmp_path / "mixed"))
    with pytest.raises(UserError, match="readers npz and lerobot both find a dataset"):
        find_sources([str(mixed)], PrepareSettings())


def changed(method, change):
    original = getattr(NpzReader, method)
    return lambda *args: change(original(*args))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cameras", (), "set `cameras`"),
        ("cameras", "front", "set `cameras`"),
        ("fps", "10", "set `fps`"),
        ("instructions", ["push"], "'pull', which is not in its `instructions`"),
        ("__init__", lambda *_: None, "must call super"),
        ("find_datasets", lambda _: [SourceFolder("/elsewhere", {})], "find_datasets"),
        ("episodes", changed("episodes", lambda found: found[::-1]), "must ascend"),
        ("rows", changed("rows", tuple), "must return EpisodeRows"),
        ("rows", changed("rows", lambda rows: rows._replace(instructions="push")), "one str a frame"),
        ("rows", changed("rows", lambda rows: rows._replace(states=rows.states[:, 0])), r"not float64 \[12\]"),
        ("rows", changed("rows", lambda rows: rows._replace(actions=rows.actions[1:])), "11 rows for 12 frames"),
        ("rows", changed("rows", lambda rows: rows._replace(actions=rows.actions * np.nan)), "NaN"),
        ("frames", changed("frames", lambda frames: [frame / 255 for frame in frames]), "not float64"),
        ("frames", changed("frames", lambda frames: [frame.T for frame in frames]), r"not uint8 \[3, 32, 32\]"),
        ("frames", changed("frames", lambda frames: list(frames)[1:]), "gave 11 frames for the 12"),
        ("frames", changed("frames", lambda frames: list(frames) * 2), "too many frames"),
    ],
)
def test_a_faulty_reader_is_refused_even_when_broken_episodes_are_skipped(
    demos, tmp_path, monkeypatch, name, value, message
):
    monkeypatch.setattr(NpzReader, name, value, raising=False)
    with pytest.raises(UserError, match=message):
        run(demos, tmp_path / "out", CHOSEN, "prepare.skip_broken=true")
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_reader_may_decode_every_frame_into_one_buffer(demos, tmp_path, monkeypatch):
    def reuse(frames):
        buffer = plain(0)
        for buffer[:] in frames:
            yield buffer

    monkeypatch.setattr(NpzReader, "frames", changed("frames", reuse))
    assert_holds_the_demos(run(demos, tmp_path / "out", CHOSEN))
