"""Real datasets of three robots, and real clips, in one run. It takes minutes."""

import json
import signal
import subprocess

import numpy as np
import pytest
from ranks import assert_agree, assert_same_bits, job, launch
from servers import wait_for
from support import WAM, outside_data, wam

import wamkit
from wamkit.checkpoints import store
from wamkit.checkpoints.metrics import read_metrics

pytestmark = pytest.mark.slow

ROBOTS = {"droid_v30": (7, 5), "gr00t_gr1_v20": (44, 20), "sample": (4, 80)}  # action values, and frame rate
# The humanoid's set declares a second camera, which has no files.
PREPARE = ["prepare.tile_height=32", "prepare.tile_width=32", "prepare.sources={gr00t_gr1_v20: {cameras: ego_view}}"]
MIX = ["data.validation_share=0", "data.weights={droid_v30: 10, sample: 0.2}"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    sources = [outside_data("droid_v30"), outside_data("gr00t_gr1_v20"), "sample", outside_data("droid_clips")]
    wam("run", *sources, *PREPARE, *MIX, "model.width=128", "validation.windows=384", f"run.dir={folder}")
    return folder


@pytest.mark.parametrize("robot", ROBOTS)
def test_each_robot_is_learned_and_acts_in_its_own_sizes_and_units(run, robot, tmp_path):
    last = read_metrics(str(run))[-1]
    share = last[f"seen_action_mse/{robot}"] / last[f"seen_mean_action_mse/{robot}"]
    print(f"{robot}: {share:.1%} of the mean action's error")
    assert share < 0.5

    wam("export", run, f"--robot={robot}", f"--out={tmp_path / 'model'}")
    inputs = wamkit.Policy.from_pretrained(tmp_path / "model").spec.inputs
    assert (inputs.action_dim, inputs.fps) == ROBOTS[robot]
    # From the recorded frames and states, through the exported model, to the recorded actions.
    source = robot if robot == "sample" else outside_data(robot)
    words = ["replay", tmp_path / "model", source, f"--out={tmp_path / 'replay.png'}", "--json"]
    errors = json.loads(wam(*words).stdout)["actions"]
    spread = np.square(wamkit.Dataset(run / "shards", robot=robot).action_statistics.std).mean()
    assert np.mean([row["rms_error"] ** 2 for row in errors]) < 0.5 * spread


def test_layouts_agree_and_a_killed_run_resumes_to_the_same_bits(run, tmp_path):
    words = [f"data.shards={run / 'shards'}", *MIX, "model.width=128", "validation.windows=6", "launch.device=cpu"]
    launch(1, [job(tmp_path / "one", *words, "train.steps=10")])
    layouts = ["parallel.zero=2", "parallel.zero=3", "parallel.tensor=2"]
    launch(2, [job(tmp_path / layout, *words, "train.steps=10", layout) for layout in layouts])
    for layout in layouts:
        assert_agree(tmp_path / layout, tmp_path / "one")

    train = ["train", *words, "train.steps=60", "checkpoint.every=5"]
    wam(*train, f"run.dir={tmp_path / 'alone'}")
    process = subprocess.Popen([*WAM, *train, f"run.dir={tmp_path / 'killed'}"])
    wait_for(lambda: store.committed_steps(str(tmp_path / "killed")))
    process.kill()
    assert process.wait() == -signal.SIGKILL and max(store.committed_steps(str(tmp_path / "killed"))) < 60
    wam(*train, f"run.dir={tmp_path / 'killed'}")
    assert_same_bits(tmp_path / "killed", tmp_path / "alone")
