"""The path of docs/aloha.md, with the `aloha` preset's cameras on a very small model."""

import json
from pathlib import Path

import h5py
import numpy as np
import openpi_robots
import torch
from made_models import SIZES, make_model, make_spec
from made_sources import write_video
from stand_in_hub import run_hub
from support import wam

from wamkit.checkpoints.folder import read_model
from wamkit.configs.load import load_settings
from wamkit.configs.serve import ServeSettings
from wamkit.data_prep.shards import ShardSet
from wamkit.launchers.cli import main
from wamkit.pipeline import Observation, Policy
from wamkit.pipeline.inference.server import Server

CAMERAS = ["cam_high", "cam_left_wrist", "cam_right_wrist", "cam_low"]
FRAMES, PROMPT = 6, "fold the towel"


def scene(seed):
    """Waves that differ in each channel, so that any shift, flip or exchange of colours or cameras shows."""
    rows, columns = np.mgrid[:480, :640, :1][:2] / 50
    a, b, phase = np.random.default_rng(seed).uniform(-2, 2, (3, 3))
    return (128 + 100 * np.sin(a * rows + b * columns + phase)).astype(np.uint8)


def record(folder):
    (folder / "demos").mkdir()
    for episode in range(2):
        with h5py.File(folder / f"demos/episode_{episode}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = np.random.default_rng(episode).random((2, FRAMES, 14))
            for number, camera in enumerate(CAMERAS):
                file[f"observations/images/{camera}"] = [scene([episode, number, frame]) for frame in range(FRAMES)]
    write_video(folder / "clips/towel.mp4", [scene(9)[::4, ::4]] * 4, rate=30)
    (folder / "clips/towel.txt").write_text("a person folds a towel")


def download(name):
    model = read_model(name)
    model.tensors()
    return Path(model.locate("config.json")).parent


def test_from_recordings_and_clips_to_a_served_robot(tmp_path):
    record(tmp_path)
    tiles = load_settings("aloha").prepare.tiles
    base = make_model(tmp_path, make_spec(action_dim=14, state_dim=14, inputs={"tiles": tiles, "fps": 50}))
    settings = {
        "extends": "aloha",
        "prepare": {"encoders": "tiny", "prompt": "{task}", "text_len": 16, "fps": 50, "instruction": PROMPT},
        "model": SIZES | {"init": str(base), "action_steps": 2},
        "train": {"steps": 3, "global_batch": 4, "precision": "fp32"},
        "data": {"workers": 0},
    }
    (tmp_path / "towel.yaml").write_text(json.dumps(settings))
    wam("run", "demos", "clips", "--config", "towel.yaml", "run.dir=towel", "data.shards=shards", cwd=tmp_path)
    before, after = (read_model(folder).tensors() for folder in (base, tmp_path / "towel/model"))
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 1e-3, "it goes on from the base"

    (tmp_path / "home").mkdir()
    with run_hub(tmp_path / "home") as hub:
        assert hub.wam("publish", tmp_path / "towel/model", "--repo", "lab/towel", "--tag", "v1")[0] == 0
        policy = Policy.from_pretrained(hub.call(download, "lab/towel@v1"))
        card = hub.files("lab/towel")["README.md"].decode()
        assert "video of clips" in card and str(tmp_path) not in card

    with h5py.File(tmp_path / "demos/episode_0.hdf5") as file:
        frames, state = {name: file[f"observations/images/{name}"][0] for name in CAMERAS}, file["observations/qpos"][0]
    server, run, seen = (
        Server(policy.spec, ServeSettings(port=0, preset="aloha", prompt=PROMPT, seed=0)),
        policy.run,
        [],
    )
    with server.running(policy):
        policy.run = lambda requests: seen.extend(requests) or run(requests)
        got = openpi_robots.drive(openpi_robots.aloha, server.url, tmp_path, state=state, **frames)
        options = [f"--config={tmp_path}/towel.yaml", "--replan=2", f"--out={tmp_path}/replay.png"]
        assert main(["replay", server.url, str(tmp_path / "demos"), *options]) == 0
    assert torch.equal(seen[1].image, seen[0].image), "replay sends a frame as the robot's client does"
    assert got["reset_pose"].tolist() == [0, -0.96, 1.16, 0, -0.3, 0]

    images = dict(zip(policy.cameras, frames.values(), strict=False))
    shards = ShardSet(str(tmp_path / "shards"))
    demos = [index.source.name for index in shards.indexes].index("demos")
    prepared = shards.window(demos, 0)["latents"][:, :1]  # An episode's first window is not augmented.
    direct = policy.prepare(Observation(images, state, PROMPT)).image
    assert torch.equal(policy.video.encode(direct[None, :, None])[0].to(prepared.dtype), prepared)
    assert (seen[0].image.float() - direct).abs().mean() < 1  # of 255
    unshrunk = {"images": {name: frame.transpose(2, 0, 1) for name, frame in frames.items()}, "state": state}
    assert torch.equal(policy.prepare(server.adapter.observation(unshrunk)).image, direct)
    np.testing.assert_allclose(got["actions"], policy.act(images, state, PROMPT, seed=0)[:25], atol=0.01)
