import shutil
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from made_sources import (
    CAMERA,
    assert_is_made_lerobot,
    assert_shows,
    colour,
    cut_short,
    edit_json,
    edit_table,
    plain,
    run,
    table_of,
    video_of,
    windows,
    write_lerobot,
    write_lines,
    write_video,
)
from safetensors.torch import load
from support import DATA, outside_data

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.data_prep.encoders import load_text_encoder
from wamkit.data_prep.sources import describe_source
from wamkit.launchers.cli import main

LENGTHS = [12, 40, 7]


@pytest.fixture
def demos(tmp_path):
    return write_lerobot(tmp_path / "demos", LENGTHS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["colours_v21", "colours_v30"])
def test_every_window_has_the_right_frames_actions_and_flags(name, out):
    run(DATA / name, out, "prepare.part_windows=70")
    rows = pa.concat_tables(map(pq.read_table, sorted((DATA / name).glob("data/*/*.parquet")))).to_pydict()
    actions, states = np.float32(rows["action"]), np.float32(rows["observation.state"])
    seen = []
    for sample in webdataset.WebDataset(sorted(map(str, out.glob("shards/*/*.tar"))), shardshuffle=False).decode(
        only=["json"]
    ):
        window = sample["json"] | load(sample["safetensors"])
        mine, start = actions[:, 3] == window["episode"], window["frame"]
        length, steps = mine.sum(), start + np.arange(32)
        assert_shows(window, actions[mine, :3])
        assert_shows(window, states[mine], column=40, tolerance=1)
        assert np.array_equal(window["actions"], actions[mine][np.minimum(steps, length - 1)])
        assert np.array_equal(window["state"], states[mine][start])
        assert np.array_equal(window["action_is_pad"], steps >= length)
        assert np.array_equal(window["frame_is_pad"], start + 4 * np.arange(9) >= length)
        assert (
            window["instruction"]
            == ["push the red block", "öffne die Schublade", "把杯子放在盘子上"][window["episode"] % 3]
        )
        seen.append([window["episode"], start])
    assert sorted(seen) == actions[:, 3:].tolist()


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        ("droid_v30", [], 226),
        ("droid_clips", [], 267),
        ("gr00t_gr1_v20", ["prepare.cameras=ego_view"], 2096),
        ("ioai_v2_image_synthetic", [], 6),
        ("ioai_v3_synthetic", [], 6),
    ],
)
def test_published_datasets_prepare(name, settings, count, out):
    shard_set = run(outside_data(name), out, *settings)
    assert shard_set.manifest.sources[0].windows == count
    assert shard_set.window(0, count - 1)["frame_is_pad"].tolist() == [False] + [True] * 8


@pytest.mark.parametrize("video", [{"g": "2"}, {"g": "25", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"}])
@pytest.mark.parametrize("rate", [30, Fraction(30000, 1001)])
def test_late_episodes_of_shared_files_get_their_own_frames(tmp_path, out, rate, video):
    # After 500 frames, counting at 30 fps is half a frame off at 29.97.
    lengths = [720, 24, 3, 26, 1, 49, 5]
    demos = write_lerobot(tmp_path / "demos", lengths, "v3.0", video_rate=rate, episodes_a_file=4, **video)
    assert_is_made_lerobot(run(demos, out, "prepare.stride=7"), lengths, stride=7)


def test_a_frame_rate_that_differs_from_the_videos_is_named(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", LENGTHS, fps=50, video_rate=30)
    with pytest.raises(UserError, match=r"episode_000000\.mp4 runs at 30 fps, but the rows at 50; .*match_frames"):
        run(demos, out)
    assert_is_made_lerobot(run(demos, out, "prepare.match_frames=order"), LENGTHS)


def test_rows_that_were_thinned_find_their_frames_by_timestamp(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", [10], fps=15)
    write_video(video_of(demos, 0), [plain(colour(0, n // 2) if n % 2 == 0 else 0) for n in range(25)], 30)
    assert_is_made_lerobot(run(demos, out, "prepare.match_frames=timestamp"), [10])


def _damage_inside(path):
    data = bytearray(path.read_bytes())
    data[-300:-100] = bytes(200)
    path.write_bytes(data)


FAULTS = {
    r"000001\.mp4 (has \d+ frames|is damaged)": lambda d: cut_short(video_of(d, 1)),
    r"000001\.mp4 is damaged or cut short": lambda d: video_of(d, 1).write_text("not a video"),
    r"000001\.mp4 (is damaged|has \d+ frames)": lambda d: _damage_inside(video_of(d, 1)),
    r"000001\.mp4 has 41 frames for its 40 rows": lambda d: write_video(video_of(d, 1), [plain(0)] * 41),
    r"000001\.mp4 is missing": lambda d: video_of(d, 1).unlink(),
    r"000001\.parquet is damaged": lambda d: cut_short(table_of(d, 1)),
    r"000001\.parquet has 7 rows of it, but meta/episodes says 40": lambda d: shutil.copy(
        table_of(d, 2), table_of(d, 1)
    ),
    "action is NaN.* at frame 39": lambda d: edit_table(table_of(d, 1), action=[[0.0, 0]] * 39 + [[np.nan, 0]]),
    "action is missing in some rows": lambda d: edit_table(table_of(d, 1), action=[[0.0, 0]] * 39 + [None]),
    "action has 3 values": lambda d: edit_table(table_of(d, 1), action=[[0.0] * 3] * 40),
    "no column action": lambda d: edit_table(table_of(d, 1), drop=["action"]),
    "no task_index 5": lambda d: edit_table(table_of(d, 1), task_index=[5] * 40),
    "not in the order": lambda d: edit_table(table_of(d, 1), frame_index=range(40, 0, -1)),
    "timestamps run at 10 fps": lambda d: edit_table(table_of(d, 1), timestamp=np.arange(40) / 10),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_broken_episode_stops_the_job_or_is_skipped_on_request(demos, out, cause, capsys):
    FAULTS[cause](demos)
    with pytest.raises(UserError, match=f"demos, episode 1: .*{cause}"):
        run(demos, out)
    assert not (out / "manifest.json").exists()
    shard_set = run(demos, out, "prepare.skip_broken=true")
    assert_is_made_lerobot(shard_set, {0: 12, 2: 7})
    assert [skipped.episode for skipped in shard_set.manifest.sources[0].skipped] == [1]
    assert "skipped (the manifest lists them): 1" in capsys.readouterr().out


def test_all_missing_files_are_listed_before_anything_is_written(demos, tmp_path, out):
    video_of(demos, 0).unlink()
    table_of(demos, 2).write_bytes(b"")
    other = write_lerobot(tmp_path / "other", [5], fps=10)
    with pytest.raises(UserError, match=r"(?s)other runs at 10 fps.*000000\.mp4 is missing.*000002\.parquet is empty"):
        run([demos, other], out, "prepare.robot=arm")
    assert not out.exists()


@pytest.mark.parametrize("lacking", [[], ["tasks"], ["episodes"]])
def test_gaps_stray_files_depth_and_missing_metadata_do_no_harm(tmp_path, out, lacking):
    lengths = {3: 5, 8: 6, 1200: 4}  # the last is filed under the wrong chunk
    demos = write_lerobot(tmp_path / "de[m]os*", lengths)
    (demos / "data/chunk-000/._episode_000003.parquet").write_text("macOS")
    depth = {"dtype": "video", "info": {"video.is_depth_map": True}}
    edit_json(demos / "meta/info.json", lambda info: info["features"].update({"observation.images.z": depth}))
    for name in lacking:
        (demos / f"meta/{name}.jsonl").unlink()
    assert_is_made_lerobot(run(demos, out), lengths)


def test_columns_are_chosen_and_joined(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", [3])
    columns = {"action.arms": [[[1, 2], [3, 4]]] * 3, "action.gripper": [True, False, True]}
    edit_table(table_of(demos, 0), drop=["action", "observation.state"], **columns)
    features = {CAMERA: {"dtype": "video"}} | {name: {"dtype": "float32"} for name in columns}
    edit_json(demos / "meta/info.json", lambda info: info.update(features=features))
    with pytest.raises(UserError, match=r"set prepare\.action to one or several of action\.arms, action\.gripper"):
        run(demos, out)
    window = windows(run(demos, out, "prepare.action=action.gripper,action.arms"))[1]
    assert window["actions"][0].tolist() == [0, 1, 2, 3, 4]
    assert "state" not in window
    assert "actions" not in windows(run(demos, tmp_path / "video", "prepare.action=none"))[0]


def test_an_instruction_may_change_within_an_episode(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", [600])
    write_lines(demos / "meta/tasks.jsonl", [{"task_index": n, "task": f"wording {n}"} for n in range(600)])
    edit_table(table_of(demos, 0), task_index=range(599, -1, -1))
    shard_set = run(demos, out, "prepare.stride=50")
    encoder = load_text_encoder(shard_set.manifest.inputs, "cpu")
    for window, row in zip(windows(shard_set), shard_set.index(0).windows, strict=True):
        assert window["instruction"] == f"wording {599 - window['frame']}"
        assert torch.equal(shard_set.text(0, int(row["text"])), encoder.embed([window["instruction"]])[0])


def test_cameras_are_chosen_and_ordered(out, tmp_path):
    source = DATA / "colours_v30"
    with pytest.raises(UserError, match=r"no colour camera top; .* observation\.images\.front, .*wrist"):
        run(source, out, "prepare.cameras=top")
    with pytest.raises(UserError, match=r"no colour camera observation\.images\.image"):
        run(source, out, "prepare.encoders=tiny", config="libero")
    shard_set = run(source, out, "prepare.encoders=tiny", "prepare.cameras=wrist", "prepare.stride=99", config="libero")
    window = windows(shard_set)[0]
    assert shard_set.manifest.sources[0].source.tiles == (True, False)
    assert_shows(window, [(128, 128, 128)], column=300, tolerance=0)
    swapped = windows(run(source, tmp_path / "swapped", "prepare.cameras=wrist,front", "prepare.stride=99"))[0]
    assert torch.equal(swapped["latents"][:, :, 0, 0], window["latents"][:, :, 0, 0])


@pytest.mark.parametrize("template", ["../other/{episode_index}.parquet", "{root}/0.parquet", "data/../../x.parquet"])
def test_paths_in_metadata_cannot_lead_outside(demos, tmp_path, out, template):
    (tmp_path / "other").mkdir()
    shutil.copy(table_of(demos, 0), tmp_path / "other/0.parquet")
    path = template.replace("{root}", str(tmp_path / "other"))
    edit_json(demos / "meta/info.json", lambda info: info.update(data_path=path))
    with pytest.raises(UserError, match="leads outside the dataset"):
        run(demos, out)


def test_demos_without_their_metadata_do_not_pass_for_clips(demos, out):
    shutil.rmtree(demos / "meta")
    with pytest.raises(UserError, match=r"need meta/info\.json"):
        run(demos, out)


def test_a_source_is_described_with_its_problems(demos):
    video_of(demos, 1).unlink()
    found = describe_source(str(demos), PrepareSettings())
    assert (found["format"], found["episodes"], found["frames"], found["action_dim"]) == ("LeRobot v2.1", 3, 59, 2)
    assert found["problems"] == [f"episode 1: {video_of(demos, 1).relative_to(demos)} is missing"]


def test_a_table_beside_the_data_is_not_taken_for_it(tmp_path, out):
    root = write_lerobot(tmp_path / "demos", LENGTHS, "v3.0")
    pq.write_table(pa.table({"episode_index": [0, 1], "progress": [0.1, 0.2]}), root / "progress.parquet")
    assert_is_made_lerobot(run(root, out), LENGTHS)


@pytest.mark.parametrize("path_of", [table_of, video_of])
def test_a_clone_without_git_lfs_is_named_and_never_skipped(demos, out, path_of):
    path_of(demos, 1).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5120\n")
    with pytest.raises(UserError, match=r"episode_000001.*git lfs pull"):
        run(demos, out, "prepare.skip_broken=true")


def test_a_column_that_no_table_has_is_reported_before_encoding(demos):
    for episode in range(len(LENGTHS)):
        edit_table(table_of(demos, episode), drop=["action"])
    (problem,) = describe_source(str(demos), PrepareSettings())["problems"]
    assert "episode 0: its table has no column action" in problem


def test_columns_that_info_json_misdescribes_or_omits_are_still_read(demos, out):
    edit_json(demos / "meta/info.json", lambda info: info["features"]["action"].update(dtype="double"))
    edit_json(demos / "meta/info.json", lambda info: info["features"].pop("observation.state"))
    inputs = run(demos, out).manifest.inputs
    assert (inputs.action_dim, inputs.state_dim) == (2, 1)


def edit_times(root, starts, stops, **more):
    """`starts` and `stops` are in frames."""
    times = {"from_timestamp": np.divide(starts, 30), "to_timestamp": np.divide(stops, 30)} | more
    edit_table(root / "meta/episodes/file-000.parquet", **{f"videos/{CAMERA}/{key}": times[key] for key in times})


@pytest.mark.parametrize("match", ["strict", "timestamp"])
def test_an_episode_may_end_at_the_time_of_its_last_frame(tmp_path, out, match):
    demos = write_lerobot(tmp_path / "demos", [5, 6, 1], "v3.0", episodes_a_file=2)
    edit_times(demos, [0, 5, 0], [4, 10, 0])
    assert_is_made_lerobot(run(demos, out, f"prepare.match_frames={match}"), [5, 6, 1])


@pytest.mark.parametrize(
    ("starts", "cause"), [([0, 5, 5, 10], "times must start again from 0"), ([0, 5, 0, 0], "the same frames")]
)
def test_wrong_times_in_a_shared_video_never_give_another_episodes_frames(tmp_path, out, starts, cause):
    demos = write_lerobot(tmp_path / "demos", [5] * 4, "v3.0", episodes_a_file=2)
    edit_times(demos, starts, np.add(starts, 5))
    with pytest.raises(UserError, match=f"episode 2: .*{cause}"):
        run(demos, out)
    assert_is_made_lerobot(run(demos, out, "prepare.skip_broken=true"), [5, 5])


def test_times_that_lose_a_frame_with_each_episode_are_not_taken_for_inclusive_ends(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", [5, 5], "v3.0")
    edit_times(demos, [0, 4], [4, 8])
    with pytest.raises(UserError, match="no usable episode"):
        run(demos, out, "prepare.skip_broken=true")


def test_videos_that_are_there_are_not_called_missing(tmp_path, out, demos):
    shared = write_lerobot(tmp_path / "shared", [3], "v3.0")
    edit_table(shared / "meta/episodes/file-000.parquet", drop=[f"videos/{CAMERA}/file_index"])
    with pytest.raises(UserError, match=r"does not say where .* needs the columns .*front/file_index"):
        run(shared, out)
    edit_json(demos / "meta/info.json", lambda info: info.update(video_path="movies/{episode_index}.mp4"))
    with pytest.raises(UserError, match=r"has videos such as videos/.* leads to movies/0\.mp4"):
        run(demos, out)


def add_camera(root, name, feature):
    shutil.copytree(video_of(root, 0).parent, video_of(root, 0).parent.with_name(name))
    edit_json(root / "meta/info.json", lambda info: info["features"].update({name: feature} if feature else {}))


def test_every_camera_is_used_or_named_as_left_out(tmp_path, out, capsys):
    demos, video = write_lerobot(tmp_path / "demos", [3]), {"dtype": "video", "info": {"video.is_depth_map": False}}
    features = {"depth_cam_rgb": video, "top": {"dtype": "Video"}, "top_depth": video, "undeclared": None}
    for name, feature in features.items():
        add_camera(demos, f"observation.images.{name}", feature)
    edit_table(table_of(demos, 0), infrared=np.full((3, 16, 16), 99).tolist(), effort=[0.0] * 3)
    infrared = {"dtype": "uint8", "shape": [16, 16]}
    edit_json(demos / "meta/info.json", lambda info: info["features"].update(infrared=infrared))
    shard_set = run(demos, out)
    tiles = [tile.camera.rpartition(".")[2] for tile in shard_set.manifest.inputs.tiles]
    assert tiles == ["front", "depth_cam_rgb", "top", "infrared"]
    assert_shows(windows(shard_set)[0], [(99, 99, 99)], column=104)
    summary = capsys.readouterr().out
    assert "cameras left out: observation.images.top_depth" in summary
    assert "columns left out: effort, observation.images.undeclared" in summary
    assert run(demos, tmp_path / "asked", "prepare.cameras=top_depth").manifest.sources[0].windows == 3


@pytest.mark.parametrize(
    ("value", "first", "note"),
    [(0, 0, "is black in frames 0 to 39"), (0, 15, "is black in frames 15 to 39"), (120, 0, "never changes")],
)
def test_a_dead_camera_is_named(demos, out, capsys, value, first, note):
    write_video(video_of(demos, 1), [plain(colour(1, frame) if frame < first else value) for frame in range(40)])
    assert len(run(demos, out).manifest.sources[0].notes) == 1
    assert f"episode 1: camera {CAMERA} {note}" in capsys.readouterr().out
    for url in (demos, out):
        assert main(["inspect", str(url)]) == 0
        assert f"episode 1: camera {CAMERA} {note}" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("name", ["info.json", "episodes.jsonl"])
def test_deeply_nested_metadata_is_refused(demos, out, name):
    (demos / "meta" / name).write_text("[" * 100_000)
    with pytest.raises(UserError, match=f"{name}.* nested too deeply"):
        run(demos, out)
