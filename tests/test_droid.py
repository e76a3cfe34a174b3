"""The path of docs/droid.md, with the `droid` presets on a very small model."""

import json
import shutil

import numpy as np
import openpi_robots
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from made_models import SIZES, make_spec
from made_sources import edit_json, run, table_of, write_lines, write_video
from support import outside_data
from test_aloha import scene

from wamkit.configs.errors import UserError
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import RelativeActions, Statistics
from wamkit.data_prep.images import resize
from wamkit.data_prep.shards import ShardSet
from wamkit.launchers.cli import main
from wamkit.pipeline import Observation, Policy
from wamkit.pipeline.inference.adapter import ClientAdapter
from wamkit.pipeline.inference.droid_preset import DroidPreset
from wamkit.pipeline.inference.server import Server

FRAMES, PROMPT = 12, "put the pen in the cup"
HOME = np.pi * np.array([0, -0.2, 0, -0.8, 0, 0.6, 0])  # where DROID's arm starts
CAMERAS = ["wrist_left", "exterior_1_left", "exterior_2_left"]  # as LeRobot's port names and orders them
SMALL = [f"model.{key}={value}" for key, value in SIZES.items()]
SMALL += ["model.init=null", "model.action_steps=2", "prepare.encoders=tiny", "prepare.text_len=32", "data.workers=0"]
SMALL += ["train.steps=2", "train.global_batch=4", "train.precision=fp32", "validation.windows=1", "launch.device=cpu"]


def view(camera, size):
    return resize(scene(CAMERAS.index(camera)), size)


def motion(episode):
    """Joint velocities, joint angles and the gripper, each [FRAMES, values]."""
    velocities = np.random.default_rng(episode).uniform(-0.6, 0.6, (FRAMES, 7))
    angles = HOME + 0.2 * (velocities.cumsum(0) - velocities)
    return velocities, angles, np.linspace(0, 1, FRAMES)[:, None]


def record(root):
    """Two demos with the columns that LeRobot's `port_droid.py` writes."""
    (root / "meta").mkdir(parents=True)
    (root / "data/chunk-000").mkdir(parents=True)
    for episode in range(2):
        velocities, angles, gripper = motion(episode)
        targets = angles + 0.2 * velocities
        columns = {
            "action": np.hstack([targets, gripper]),
            "action.joint_position": targets,
            "action.joint_velocity": velocities,
            "action.gripper_position": gripper[:, 0],
            "observation.state": np.hstack([angles, gripper]),
            "observation.state.joint_position": angles,
            "observation.state.gripper_position": gripper[:, 0],
        }
        rows = {name: values.tolist() for name, values in columns.items()}
        rows |= {"is_episode_successful": [True] * FRAMES, "task_index": [0] * FRAMES}
        pq.write_table(pa.table(rows), table_of(root, episode))
        for camera in CAMERAS:
            video = root / f"videos/chunk-000/observation.images.{camera}/episode_{episode:06d}.mp4"
            frames = [np.roll(view(camera, (180, 320)), (1 + episode) * frame, 1) for frame in range(FRAMES)]
            write_video(video, frames, 15, pixels="yuv444p", preset="ultrafast", crf="0")
    features = {f"observation.images.{camera}": {"dtype": "video"} for camera in CAMERAS}
    features |= {name: {"dtype": "float32"} for name in columns}
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": "v2.1", "fps": 15, "features": features}))
    write_lines(root / "meta/episodes.jsonl", [{"episode_index": n, "length": FRAMES} for n in range(2)])
    write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": PROMPT}])
    return root


def train(folder, *words):
    words = [*SMALL, f"run.dir={folder}/run", f"data.shards={folder}/shards", *words]
    assert main(["run", str(record(folder / "demos")), "--config=droid", *words]) == 0
    return folder / "run/model"


def test_from_lerobots_droid_to_openpis_program(tmp_path):
    policy = Policy.from_pretrained(train(tmp_path, "data.success_column=is_episode_successful"))
    velocities, angles, gripper = motion(0)
    window = ShardSet(str(tmp_path / "shards")).window(0, 0)  # An episode's first window is not augmented.
    np.testing.assert_allclose(window["actions"][:FRAMES], np.hstack([velocities, gripper]), atol=1e-6)

    exterior, wrist = (view(camera, (720, 1280)) for camera in ("exterior_1_left", "wrist_left"))
    sent = {"exterior": exterior, "wrist": wrist, "joints": angles[0], "gripper": gripper[0, 0], "prompt": PROMPT}
    server, real, seen = Server(policy.spec, ServeSettings(port=0, preset="droid", seed=0)), policy.run, []
    with server.running(policy):
        policy.run = lambda requests: seen.extend(requests) or real(requests)
        got = openpi_robots.drive(openpi_robots.droid, server.url, tmp_path, **sent)
        assert main(["replay", server.url, str(tmp_path / "demos"), "--config=droid", f"--out={tmp_path}/a.png"]) == 0
    assert (got["actions"].shape, got["horizon"]) == ((10, 8), 10)

    trained_on = policy.video.decode(window["latents"][None, :, :1].float())
    for request in seen[:2]:  # the program's, and replay's first
        assert torch.equal(request.raw_state, window["state"])
        served = policy.video.decode(policy.video.encode(request.image[None, :, None]))
        assert (served.float() - trained_on).abs().mean() < 1  # of 255
    state = np.append(angles[0], gripper[0])
    direct = Observation(dict(zip(policy.cameras, (exterior, wrist), strict=True)), state, PROMPT, 0)
    assert (seen[0].image.float() - policy.prepare(direct).image).abs().mean() < 1
    np.testing.assert_allclose(got["actions"], policy.act(*direct)[:10], atol=0.01)


def test_a_model_of_lerobots_own_action_column_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("wamkit.pipeline.inference.server._bind", lambda *_: pytest.fail("it would have listened"))
    assert main(["serve", str(train(tmp_path, "prepare.action=action")), "--preset=droid"]) == 1
    assert "as a position does" in capsys.readouterr().err


def test_the_columns_and_cameras_of_openpis_converter_give_the_same_window(tmp_path):
    port = record(tmp_path / "port")
    converted = shutil.copytree(port, tmp_path / "converted")
    cameras = ["wrist_image_left", "exterior_image_1_left", "exterior_image_2_left"]
    for old, new in zip(CAMERAS, cameras, strict=True):
        (converted / f"videos/chunk-000/observation.images.{old}").rename(converted / "videos/chunk-000" / new)
    for episode in range(2):
        velocities, angles, gripper = motion(episode)
        columns = {"actions": np.hstack([velocities, gripper]), "joint_position": angles, "gripper_position": gripper}
        rows = {name: values.tolist() for name, values in columns.items()} | {"task_index": [0] * FRAMES}
        pq.write_table(pa.table(rows), table_of(converted, episode))
    features = {name: {"dtype": "video"} for name in cameras}
    features |= {name: {"dtype": "float32", "names": [name]} for name in columns}
    edit_json(converted / "meta/info.json", lambda info: info.update(features=features))

    def first_window(source, *words):
        words = ["prepare.encoders=tiny", "prepare.stride=99", *words]
        return run(source, tmp_path / f"{source.name}-shards", *words, config="droid").window(0, 0)

    got = first_window(converted, "prepare.action=actions", "prepare.state=joint_position,gripper_position")
    torch.testing.assert_close(got, first_window(port), rtol=0, atol=0)


def test_droid_demos_without_joint_velocities_are_refused(tmp_path, capsys):
    source = str(outside_data("droid_v30"))
    assert main(["prepare", source, "--config=droid", "prepare.encoders=tiny", f"--out={tmp_path}/shards"]) == 1
    assert "has no column action.joint_velocity" in capsys.readouterr().err


def around(means, gripper=(0, 1)):
    low, high = ([*np.add(means, side), end] for side, end in zip((-1, 1), gripper, strict=True))
    return Statistics(min=low, max=high, mean=[*means, 0.5], std=[0.3] * 8)


STILL = np.zeros(7)


def adapter(settings=(), inputs=(), state_dim=8, max_delay=0, **scaling):
    spec = make_spec(DroidPreset.cameras, 8, state_dim, {"fps": 15} | dict(inputs), max_delay=max_delay)
    scaling = {"action": around(STILL), "state": around(HOME)} | scaling
    spec = spec.model_copy(update={"scaling": spec.scaling.model_copy(update=scaling)})
    return ClientAdapter(spec, ServeSettings(**{"preset": "droid"} | dict(settings)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": {"fps": 5}}, "runs at 15 Hz, and this model at 5"),
        ({"inputs": {"horizon": 8}}, "sends 10 actions at a time, and this model gives 8"),
        ({"state_dim": 7}, "8 action and 8 state values, and this model has 8 and 7"),
        ({"relative": RelativeActions(action_values=[0], state_values=[0], absolute=around(HOME))}, "are targets"),
        ({"action": around(STILL, gripper=(-1, 1))}, "last action value runs from -1 to 1"),
        ({"state": around(HOME, gripper=(0, 255))}, "last state value runs from 0 to 255"),
        ({"state": around(np.degrees(HOME))}, "state value 3 averages -144"),
        ({"state": around(np.roll(HOME, 1))}, "state value 3 averages 0"),
    ],
)
def test_a_model_in_other_units_is_refused_with_the_cause(change, message):
    with pytest.raises(UserError, match=message):
        adapter(**change)


def request(size=(720, 1280)):
    frames = dict.fromkeys(DroidPreset.cameras, np.full((*size, 3), 200, np.uint8))
    return DroidPreset.encode_request(frames, np.arange(8.0), PROMPT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation/joint_position": np.zeros(8)}, "joint_position should be 7 numbers"),
        ({"observation/gripper_position": "open"}, "gripper_position should be 1 number"),
        ({"observation/gripper_position": None}, "looks for the key 'observation/gripper_position'"),
        ({"observation/wrist_image_left": None}, "no image for the camera wrist_image_left"),
        ({"observation/joint_positions": STILL}, "did you mean observation/joint_position"),
        ({"state": np.zeros(8)}, "takes the state only as"),
    ],
)
def test_a_wrong_request_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        adapter().observation({key: value for key, value in (request() | change).items() if value is not None})


def test_what_else_a_request_may_hold():
    more = {"observation/gripper_position": 0.5, "observation/exterior_image_2_left": np.zeros((9, 9, 3), np.uint8)}
    assert adapter().observation(request() | more).state.tolist() == [*range(7), 0.5]
    assert adapter(state_dim=0).observation(request()).state is None
    images = adapter({"camera_size": (480, 640)}).observation(request((480, 640))).images
    assert [(image.shape, image.min()) for image in images.values()] == [((168, 224, 3), 200)] * 2


@pytest.mark.parametrize(("trained", "offered"), [(4, 4), (12, 9)])
def test_a_prefix_is_rows_of_the_last_reply(trained, offered):
    served, chunk = adapter(max_delay=trained), np.random.default_rng(0).random((32, 8), np.float32)
    prefix = {"prev_chunk_left_over": served.reply(chunk)["actions"][3:], "inference_delay": 2}
    observation = served.observation(request() | prefix)
    assert np.array_equal(observation.prev_chunk_left_over, chunk[3:10]) and observation.inference_delay == 2
    assert served.metadata["max_delay"] == offered


def test_the_default_preset_names_the_right_one():
    with pytest.raises(UserError, match="needs --preset droid"):
        adapter({"preset": "plain"}).observation(request())
