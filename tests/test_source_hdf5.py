"""The files are written as the tools write them, which docs/sources.md describes."""

import io
import json
import os

import h5py
import numpy as np
import pytest
from made_sources import TOLERANCE, cut_short, pictures, plain, run, windows, write_video
from PIL import Image

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage

RED, DARK = (220, 30, 30), (20, 20, 20)
LENGTH = 6
VALUES = np.arange(LENGTH * 14.0).reshape(LENGTH, 14)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def scene():
    """Frames as the model should see them: red at the top left, and ever brighter at the bottom right."""
    frames = np.stack([plain(DARK, (64, 64))] * LENGTH)
    frames[:, :32, :32], frames[:, 32:, 32:] = RED, 40 * np.arange(LENGTH).reshape(-1, 1, 1, 1)
    return frames


def assert_scene(found):
    for window in found:
        picture = pictures(window)[0]
        quarter = picture.shape[0] // 4
        got = picture[[quarter, quarter, 3 * quarter], [quarter, 3 * quarter, 3 * quarter]]
        assert np.abs(got - [RED, DARK, [40 * window["frame"]] * 3]).max() <= TOLERANCE


def opencv_jpegs(frames):
    """What `cv2.imencode` makes of RGB frames, which it takes for BGR."""
    buffers = [io.BytesIO() for _ in frames]
    for frame, buffer in zip(frames, buffers, strict=True):
        Image.fromarray(frame[..., ::-1]).save(buffer, "JPEG", quality=95)
    return [buffer.getvalue() for buffer in buffers]


def write(path, datasets, attributes=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file.create_dataset(name, data=data, compression="gzip" if np.ndim(data) == 4 else None)
        for name, value in (attributes or {}).items():
            file["data"].attrs[name] = value if isinstance(value, str) else json.dumps(value)
    return path


def write_aloha(path, images=None, action=VALUES):
    images = scene() if images is None else images
    return write(path, {"observations/images/cam_high": images, "observations/qpos": -VALUES, "action": action})


@pytest.mark.parametrize("convention", ["opengl", "opencv"])
def test_libero_demos_become_what_the_papers_datasets_hold(tmp_path, out, convention):
    stored = scene()[:, ::-1, ::-1] if convention == "opengl" else scene()[:, :, ::-1]
    actions = np.c_[VALUES[:, :6], [-1, -1, 1, 1, 1, 1]]
    demo = {"obs/agentview_rgb": stored, "obs/eye_in_hand_rgb": stored * 0, "obs/gripper_states": VALUES[:, 6:8]}
    demo |= {"obs/ee_states": VALUES[:, :6], "obs/agentview_depth": np.zeros((LENGTH, 64, 64, 1)), "actions": actions}
    attributes = {"problem_info": {"language_instruction": '"open the drawer"'}, "macros_image_convention": convention}
    attributes["env_args"] = {"env_kwargs": {"control_freq": 20}}
    datasets = {f"data/demo_{n}/{name}": data for n in (10, 2) for name, data in demo.items()}
    write(tmp_path / "libero_goal/open_demo.hdf5", datasets, attributes)
    shard_set = run(tmp_path / "libero_goal", out, "prepare.encoders=tiny", config="libero")
    found = windows(shard_set)
    assert_scene(found)
    assert shard_set.index(0).lists["episodes"] == ["open_demo.hdf5/demo_2", "open_demo.hdf5/demo_10"]
    assert (shard_set.manifest.inputs.fps, found[0]["instruction"]) == (20, "open the drawer")
    assert found[1]["state"].tolist() == VALUES[1, :8].tolist()
    assert found[0]["actions"][:4, 6].tolist() == [1, 0, 0, 0], "LIBERO's own files observe after acting"
    with pytest.raises(UserError, match="LIBERO records changes"):
        run(tmp_path / "libero_goal", tmp_path / "thin", "prepare.encoders=tiny", "prepare.thin=2", config="libero")
    with pytest.raises(UserError, match="convert_gripper: True there"):
        run(tmp_path / "libero_goal", out, "prepare.encoders=tiny", "prepare.action=actions", config="libero")


def test_demos_that_state_no_rate_are_thinned_from_the_given_one(tmp_path, out):
    shard_set = run(
        write_aloha(tmp_path / "episode_0.hdf5"), out, "prepare.fps=50", "prepare.thin=2", "prepare.instruction=go"
    )
    found = windows(shard_set)
    assert shard_set.manifest.inputs.fps == 25
    assert_scene([window | {"frame": 2 * window["frame"]} for window in found])
    assert found[0]["actions"][:3].tolist() == VALUES[1::2].tolist()


def test_robomimic_images_are_upright_already(tmp_path, out):
    demo = {"obs/agentview_image": scene(), "next_obs/agentview_image": scene() * 0, "actions": VALUES[:, :7]}
    demo |= {"obs/robot0_eef_pos": VALUES[:, :3], "obs/robot0_eef_quat": VALUES[:, 3:7]}
    demo |= {"obs/robot0_gripper_qpos": VALUES[:, 7:9], "obs/object": VALUES}
    environment = {"env_name": "Lift", "env_kwargs": {"control_freq": 20}}
    path = write(tmp_path / "image.hdf5", {f"data/demo_0/{k}": v for k, v in demo.items()}, {"env_args": environment})
    shard_set = run(path, out, "prepare.instruction=lift the cube")
    found = windows(shard_set)
    assert_scene(found)
    assert (found[2]["source"], shard_set.index(0).tasks()) == ("image", ["Lift"])
    assert (found[2]["state"].tolist(), found[2]["actions"][0].tolist()) == (list(VALUES[2, :9]), list(VALUES[2, :7]))


@pytest.mark.parametrize("compressed", [False, True])
def test_aloha_episodes_take_instruction_task_and_rate_from_the_user(tmp_path, out, compressed):
    padded = np.array([list(jpeg.ljust(4000, b"\0")) for jpeg in opencv_jpegs(scene())], np.uint8)
    for task, action in (("fold", VALUES), ("pour", -VALUES)):
        write_aloha(tmp_path / f"aloha/{task}/episode_0.HDF5", padded if compressed else None, action)
    write_video(tmp_path / "aloha/fold/episode_0_video.mp4", [plain(0)])
    with pytest.raises(UserError, match=r"(?s)prepare\.fps.*prepare\.instruction"):
        run(tmp_path / "aloha", out)
    each = "prepare.sources={fold: {instruction: fold the towel, task: towel}, pour: {instruction: pour}}"
    shard_set = run(tmp_path / "aloha", out, "prepare.fps=50", each)
    found = windows(shard_set)
    assert_scene(found)
    assert (found[3]["instruction"], windows(shard_set, 1)[0]["instruction"]) == ("fold the towel", "pour")
    assert shard_set.index(0).tasks() == ["towel"]
    assert (found[3]["state"].tolist(), found[3]["actions"][0].tolist()) == (list(-VALUES[3]), list(VALUES[3]))


def test_a_recorder_that_stored_bgr_is_put_right_on_request(tmp_path, out):
    path = write_aloha(tmp_path / "episode_0.hdf5", scene()[..., ::-1])
    assert_scene(windows(run(path, out, "prepare.fps=50", "prepare.instruction=x", "prepare.swap_red_blue=true")))


@pytest.mark.parametrize("paired", [False, True])
def test_a_robotwin_action_is_the_next_position(tmp_path, out, paired):
    folder, jpegs = tmp_path / "twin/beat_block_hammer/demo_clean", np.array(opencv_jpegs(scene()))
    if paired:
        datasets = {"vision/cam_head/colors": jpegs[:-1], "instructions": '["hit it", "strike it"]'}
        datasets["additional_info/frequency"] = 25  # simulator steps between frames
        names = [f"{side}_{part}_joint_states" for side in ("left", "right") for part in ("arm", "ee")]
        for name, values in zip(names, np.split(VALUES, [6, 7, 13], 1), strict=True):
            datasets |= {f"state/{name}": values[:-1], f"action/{name}": values[1:]}
    else:
        datasets = {"observation/head_camera/rgb": jpegs, "joint_action/vector": VALUES}
        wordings = {"seen": ["hit it", "strike it"], "unseen": ["held out"]}
        storage.write_bytes(f"{folder}/instructions/episode0.json", json.dumps(wordings).encode())
    write(folder / "data/episode0.hdf5", datasets)
    shard_set = run(tmp_path / "twin", out, "prepare.fps=15", "prepare.cameras=cam_high")
    found = windows(shard_set)
    assert_scene(found)
    assert [window["instruction"] for window in found] == ["hit it", "strike it"] * 2 + ["hit it"]
    assert (found[0]["source"], shard_set.index(0).tasks()) == ("beat_block_hammer/demo_clean", ["beat_block_hammer"])
    assert (found[4]["state"].tolist(), found[4]["actions"][0].tolist()) == (list(VALUES[4]), list(VALUES[5]))


def test_robotwin_jpegs_that_are_marked_as_rgb_are_left_so(tmp_path, out):
    jpegs = opencv_jpegs(scene())
    for number in range(0, LENGTH, 2):
        Image.fromarray(scene()[number]).save(buffer := io.BytesIO(), "JPEG", quality=95, comment="XPL-RGB1")
        jpegs[number] = buffer.getvalue()
    path = write(tmp_path / "a.hdf5", {"observation/head_camera/rgb": np.array(jpegs), "joint_action/vector": VALUES})
    assert_scene(windows(run(path, out, "prepare.fps=15", "prepare.instruction=x")))


def test_demos_without_pictures_are_refused_for_that(tmp_path, out):
    with pytest.raises(UserError, match="with cameras"):
        run(write(tmp_path / "low_dim.hdf5", {"data/demo_0/actions": VALUES, "data/demo_0/states": VALUES}), out)


def test_large_sources_of_equal_sizes_and_times_are_told_apart(tmp_path, out, monkeypatch):
    monkeypatch.setattr("wamkit.data_prep.sources.folder.HASHED_BYTES", 0)
    for task, action in (("fold", VALUES), ("pour", -VALUES)):
        os.utime(write_aloha(tmp_path / task / "episode_0.hdf5", action=action), (0, 0))
        manifest = run(tmp_path / task, out, "prepare.fps=50", "prepare.instruction=x").manifest
    assert [stored.source.name for stored in manifest.sources] == ["fold", "pour"]


def test_broken_files_are_listed_together_or_skipped(tmp_path, out):
    folder, settings = tmp_path / "aloha", ["prepare.fps=50", "prepare.instruction=x"]
    good = write_aloha(folder / "episode_0.hdf5")
    cut_short(write_aloha(folder / "episode_1.hdf5"))
    write_aloha(folder / "episode_2.hdf5", action=VALUES[:-1])
    with h5py.File(write_aloha(folder / "episode_3.hdf5"), "a") as file:
        del file["action"]
        file["action"] = h5py.ExternalLink(good, "action")
    write_aloha(folder / "episode_4.hdf5", action=VALUES * np.nan)
    write_aloha(folder / "episode_5.hdf5", np.zeros((LENGTH, 100), np.uint8))
    with pytest.raises(
        UserError, match=r"(?s)1\.hdf5 is damaged.*2\.hdf5: its lengths disagree.*3\.hdf5: it has no action"
    ):
        run(folder, out, *settings)
    stored = run(folder, out, *settings, "prepare.skip_broken=true").manifest.sources[0]
    assert (stored.windows, [skipped.episode for skipped in stored.skipped]) == (LENGTH, [1, 2, 3, 4, 5])


def test_hdf5_is_read_from_s3(tmp_path, out, s3):
    storage.write_bytes(f"{s3}/aloha/episode_0.hdf5", write_aloha(tmp_path / "local.hdf5").read_bytes())
    assert_scene(windows(run(f"{s3}/aloha", out, "prepare.fps=50", "prepare.instruction=x")))


@pytest.mark.parametrize("attributes", [{}, {"problem_info": {"language_instruction": "open"}}])
@pytest.mark.parametrize("lag", [0, 1], ids=["regenerated", "own"])
def test_a_libero_action_follows_its_observation(tmp_path, out, lag, attributes):
    """Action t takes the joints from t to t + 1. The simulator's states decide, whichever attributes were copied."""
    joints = np.arange(LENGTH + 1.0)[:, None].repeat(7, 1)
    seen = joints[lag:][:LENGTH]
    demo = {"actions": joints[:-1], "states": np.c_[np.zeros(LENGTH), joints[:-1], VALUES], "obs/joint_states": seen}
    demo |= {
        "obs/ee_states": seen[:, :6],
        "obs/gripper_states": seen[:, :2],
        "obs/agentview_rgb": scene()[:, ::-1, ::-1],
    }
    path = write(tmp_path / "open_demo.hdf5", {f"data/demo_0/{k}": v for k, v in demo.items()}, attributes)
    found = windows(run(path, out, "prepare.fps=20"))
    assert_scene(found)
    assert [window["actions"][0, 0] for window in found] == [window["state"][0] for window in found]
    assert len(found) == LENGTH - lag


def test_cameras_of_any_channels_are_used(tmp_path, out):
    rgba, grey = np.concatenate([scene(), scene()[..., :1]], 3), np.full((LENGTH, 64, 64, 1), 77, np.uint8)
    cameras = {"a_rgba": rgba, "b_planes": scene().transpose(0, 3, 1, 2), "c_grey": grey, "depth_cam_rgb": scene()}
    demo = {f"obs/{name}": images for name, images in cameras.items()} | {"obs/a_depth": grey, "actions": VALUES}
    path = write(tmp_path / "a.hdf5", {f"data/demo_0/{name}": data for name, data in demo.items()})
    shard_set = run(path, out, "prepare.fps=20", "prepare.instruction=x", "prepare.state=none")
    assert [tile.camera for tile in shard_set.manifest.inputs.tiles] == list(cameras)
    assert np.abs(pictures(windows(shard_set)[0])[0, 8, 8::32] - [RED, RED, [77] * 3, RED]).max() <= TOLERANCE
