import json
import os
import sys

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import DATA, ROOT, wam

from wamkit.launchers.cli import main
from wamkit.pipeline.simulators.metaworld import CAMERA, MetaWorld
from wamkit.pipeline.simulators.record import Recorded, record

SAMPLE = ROOT / "data_prep" / "sample"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def read_episodes(root):
    """Each episode's metadata, rows and frames, found the way LeRobot finds them."""
    info = json.loads((root / "meta/info.json").read_text())
    rows = pq.read_table(root / "data")
    videos = {}
    for episode in pq.read_table(root / EPISODES).to_pylist():
        video = {key.rpartition("/")[2]: value for key, value in episode.items() if key.startswith("videos/")}
        path = root / info["video_path"].format(video_key=CAMERA, **video)
        if path not in videos:
            with av.open(path) as file:
                videos = {path: {round(frame.time * info["fps"]): frame for frame in file.decode()}}
        span = range(*(round(video[key] * info["fps"]) for key in ("from_timestamp", "to_timestamp")))
        frames = [videos[path][number] for number in span]
        yield episode, rows[episode["dataset_from_index"] : episode["dataset_to_index"]].to_pydict(), frames


def assert_replays(simulator, placement, rows, frames):
    simulator.reset(placement)
    seen, done = [], []
    for state, action in zip(rows["observation.state"], rows["action"], strict=True):
        np.testing.assert_allclose(state, simulator.state(), atol=1e-5)
        seen.append(simulator.image())
        done.append(simulator.step(np.float32(action)))
    assert done == [False] * (len(frames) - 1) + [True]
    stored = np.stack([frame.to_ndarray(format="rgb24") for frame in frames]).astype(np.float32)
    error = np.abs(stored - seen).mean()
    assert error < 4
    assert error < min(np.abs(stored - np.roll(seen, shift, axis=0))[1:-1].mean() for shift in (-1, 1))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, osmesa):
    """Two demos, around a second episode in which the expert is made to fail."""
    out = tmp_path_factory.mktemp("recorded")
    reset = MetaWorld.reset

    def reset_and_freeze(self, placement):
        reset(self, placement)
        self.step = (lambda _: False) if placement == 1 else lambda action: MetaWorld.step(self, action)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetaWorld, "reset", reset_and_freeze)
        patch.setattr("wamkit.pipeline.simulators.metaworld.MAX_STEPS", 80)
        return out, record(str(out), ["button-press"], demos=2, seed=7)


def test_failed_episodes_are_left_out_and_counted(recorded):
    out, results = recorded
    assert results == [Recorded("button-press", demos=2, frames=pq.read_table(out / "data").num_rows, failed=1)]


def test_a_row_holds_the_observation_before_its_action(recorded):
    with MetaWorld("button-press", seed=7) as simulator:
        for placement, (_, rows, frames) in zip((0, 2), read_episodes(recorded[0]), strict=True):
            assert_replays(simulator, placement, rows, frames)


def test_files_have_the_form_that_lerobot_writes(recorded):
    ours, theirs = recorded[0], DATA / "colours_v30"
    for name in (EPISODES, "meta/tasks.parquet", "data/chunk-000/file-000.parquet"):
        expected = {column for column in pq.read_schema(theirs / name).names if "wrist" not in column}
        assert set(pq.read_schema(ours / name).names) == expected
    assert pq.read_schema(ours / "meta/tasks.parquet").pandas_metadata["index_columns"] == ["__index_level_0__"]
    info, expected = (json.loads((root / "meta/info.json").read_text()) for root in (ours, theirs))
    assert info.keys() == expected.keys()
    assert info["features"][CAMERA]["info"].keys() == expected["features"][CAMERA]["info"].keys()
    stats = json.loads((ours / "meta/stats.json").read_text())
    assert np.shape(stats[CAMERA]["mean"]) == (3, 1, 1)
    actions = pq.read_table(ours / "data")["action"].to_pylist()
    np.testing.assert_allclose(stats["action"]["std"], np.std(actions, axis=0))


def test_the_sample_is_small_and_complete():
    assert sum(path.stat().st_size for path in SAMPLE.rglob("*") if path.is_file()) < 5_000_000
    tasks, indices, demos = [], [], set()
    for episode, rows, frames in read_episodes(SAMPLE):
        assert rows["episode_index"] == [episode["episode_index"]] * len(frames)
        assert rows["frame_index"] == list(range(episode["length"]))
        assert (frames[0].key_frame, frames[0].height, frames[0].width) == (True, 128, 128)
        assert np.shape(rows["action"]) == np.shape(rows["observation.state"]) == (len(frames), 4)
        assert np.abs(rows["action"]).max() <= 1
        tasks += episode["tasks"]
        indices += rows["index"]
        demos.add(str(rows["action"]))
    assert tasks == np.repeat(["open the drawer", "press the button", "open the window", "open the door"], 40).tolist()
    assert indices == list(range(json.loads((SAMPLE / "meta/info.json").read_text())["total_frames"]))
    assert len(demos) == 160


def test_the_sample_shows_todays_simulator(osmesa):
    _, rows, frames = next(read_episodes(SAMPLE))
    with MetaWorld("drawer-open", seed=0) as simulator:
        assert_replays(simulator, 0, rows, frames)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tasks", "door-open", "drawer-opn"], "did you mean drawer-open?"),
        (["--tasks", "door-open", "door-open"], "twice"),
        (["--demos", "0"], "--demos must be 1 or more"),
        (["--seed", "-1"], "--seed 0 or more"),
        ([], "pip install '.[metaworld]'"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(words, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld.policies", None)
    assert main(["record", "--out", str(tmp_path / "out"), *words]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_folder_with_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "mine").write_text("keep")
    assert main(["record", "--out", str(tmp_path)]) == 1
    assert "is not empty" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["keep"]


def test_a_broken_opengl_library_is_named(tmp_path):
    for suffix in ["", *(f".{version}" for version in range(10))]:
        (tmp_path / f"libOSMesa.so{suffix}").touch()
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "MUJOCO_GL": "osmesa"}
    assert "apt install libosmesa6" in wam("record", "--out", tmp_path / "out", status=1, env=env).stderr
    assert not (tmp_path / "out").exists()


def test_an_interrupted_recording_is_not_a_dataset(tmp_path, monkeypatch, osmesa):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("wamkit.pipeline.simulators.record._tasks_table", interrupt)
    assert main(["record", "--out", str(tmp_path), "--tasks", "handle-press", "--demos", "1"]) == 130
    assert list(tmp_path.rglob("*.mp4"))
    assert not (tmp_path / "meta/info.json").exists()
