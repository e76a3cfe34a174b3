"""The RoboTwin policy module, under the calls that RoboTwin's script/eval_policy.py makes, and its results."""

import json
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from made_models import make_model, make_spec
from made_studies import small_study
from support import ROOT, wam

from wamkit.checkpoints.folder import read_model
from wamkit.configs.serve import ServeSettings
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy
from wamkit.pipeline.inference.server import Server

CAMERAS = {"head_camera": "cam_high", "left_camera": "cam_left_wrist", "right_camera": "cam_right_wrist"}
MODULE = SimpleNamespace(**runpy.run_path(str(ROOT / "pipeline/simulators/wamkit_policy.py")))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    spec = make_spec([f"observation.images.{name}" for name in CAMERAS.values()], action_dim=14, state_dim=14)
    folder = make_model(tmp_path_factory.mktemp("robotwin"), spec)
    server, policy = Server(spec, ServeSettings(port=0)), Policy.from_pretrained(folder)
    server.metadata |= read_model(folder).config.identity(None, False)
    with server.running(policy):
        args = {"server": server.url, "ckpt_setting": server.metadata["model_id"], "seed": 0}
        yield SimpleNamespace(folder=folder, policy=policy, args=args)


class Task:
    step_lim = 60

    def __init__(self, succeeds_at=None):
        self.succeeds_at, self.take_action_cnt, self.eval_success = succeeds_at, 0, False
        self.actions, self.observations = [], []

    def get_instruction(self):
        return np.random.choice(["lift the pot"])

    def get_obs(self):
        random = np.random.default_rng(self.take_action_cnt)
        cameras = {name: {"rgb": random.integers(0, 256, (240, 320, 3), np.uint8)} for name in CAMERAS}
        self.observations.append({"observation": cameras, "joint_action": {"vector": random.uniform(-1, 3, 14)}})
        return self.observations[-1]

    def take_action(self, action, action_type):
        assert action_type == "qpos"
        self.actions.append(action)
        self.take_action_cnt += 1
        self.eval_success = self.take_action_cnt == self.succeeds_at


def test_robotwin_gets_the_policys_own_actions_and_renders_once_a_chunk(served, monkeypatch):
    seeds, prepare = [], served.policy.prepare
    monkeypatch.setattr(served.policy, "prepare", lambda seen: seeds.append(seen.seed) or prepare(seen))
    model = MODULE.get_model(served.args)
    tasks = [Task(), Task(succeeds_at=30)]
    for task in tasks:
        MODULE.reset_model(model)
        while task.take_action_cnt < task.step_lim and not task.eval_success:
            MODULE.eval(task, model, task.get_obs())
    assert [(len(task.actions), len(task.observations)) for task in tasks] == [(60, 3), (30, 2)]
    assert len(set(seeds)) == 5
    seen = tasks[0].observations[1]
    images = {f"observation.images.{ours}": seen["observation"][theirs]["rgb"] for theirs, ours in CAMERAS.items()}
    expected = served.policy.act(images, seen["joint_action"]["vector"], "lift the pot", seeds[1])
    assert np.array_equal(tasks[0].actions[24:48], expected[:24])


def test_results_cannot_be_filed_under_another_models_name(served):
    with pytest.raises(SystemExit, match=f"give --ckpt_setting {served.args['ckpt_setting']}"):
        MODULE.get_model(served.args | {"ckpt_setting": "best"})


def test_the_papers_protocol_has_its_scenes_its_noise_and_a_name_of_its_own(served, monkeypatch):
    seeds, prepare = [], served.policy.prepare
    monkeypatch.setattr(served.policy, "prepare", lambda seen: seeds.append(seen.seed) or prepare(seen))
    with pytest.raises(SystemExit, match="'seed': 42"):
        MODULE.get_model(served.args | {"protocol": "paper"})
    args, name = served.args | {"protocol": "paper", "seed": 42}, f"{served.args['ckpt_setting']}-paper"
    with pytest.raises(SystemExit, match=f"give --ckpt_setting {name}"):
        MODULE.get_model(args)
    model, task = MODULE.get_model(args | {"ckpt_setting": name}), Task()
    for _ in range(2):
        MODULE.eval(task, model, task.get_obs())
    want = torch.randn(32, 14, generator=torch.Generator().manual_seed(42))
    assert len(seeds) == 2 and all(torch.equal(served.policy.noise(seed)[1], want) for seed in seeds)


def test_results_are_read_and_gaps_and_doubles_are_named(served, tmp_path, capsys):
    def leave(task, config, rate, name=served.args["ckpt_setting"], time="2027-01-02 09:00:00"):
        folder = tmp_path / "eval_result" / task / "wamkit_policy" / config / name / time
        folder.mkdir(parents=True)
        (folder / "_result.txt").write_text(f"Timestamp: {time}\n\nInstruction Type: unseen\n\n{rate}")

    def read(*words, status=1):
        where = [f"--read={tmp_path / 'eval_result'}", f"--out={tmp_path}"]
        assert main(["eval", str(served.folder), "--benchmark=robotwin", *where, *words]) == status
        return capsys.readouterr().err

    leave("lift_pot", "demo_clean", 1.0, name="wam-other")
    assert "has no TASK/" in read()
    leave("lift_pot", "demo_clean", 0.57)
    leave("lift_pot", "demo_randomized", 0.0)
    leave("place_fan", "demo_clean", 1.0)
    assert "no result for place_fan in demo_randomized" in read()
    leave("place_fan", "demo_randomized", 0.29)
    assert "10 episodes cannot give" in read("--trials=10")
    assert "all 50 tasks with unseen instructions, and" in read("--protocol=paper-like")
    assert "read results of other seeds with" in read("--protocol=paper", "--tasks=lift_pot")
    leave("lift_pot", "demo_clean", 0.11, name=f"{served.args['ckpt_setting']}-paper")
    read("--protocol=paper", "--tasks=lift_pot", status=0)
    assert json.loads((tmp_path / "results.json").read_text())["successes"] == 11
    read(status=0)
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["successes"], results["episodes"]) == (186, 400)
    assert {name: row["successes"] for name, row in results["groups"].items()} == {
        "demo_clean": 157,
        "demo_randomized": 29,
    }
    leave("place_fan", "demo_clean", 0.5, time="2027-01-03 09:00:00")
    assert "two results of one task" in read()


def test_a_study_waits_for_robotwins_results_and_takes_a_columns_tasks(tmp_path, small_shards):
    columns = {"held-out": {"full": {"tasks": "place_fan"}}}
    study, out = (
        small_study(tmp_path, eval={"benchmark": "robotwin", "groups": "demo_clean"}, columns=columns),
        tmp_path / "out",
    )
    words = ["study", study, small_shards, f"--out={out}", "--only=train,eval,report"]
    name = re.search(r"seed-0/model, as (wam-\w+)", wam(*words, status=1).stderr)[1]
    for task, rate in {"lift_pot": 1.0, "place_fan": 0.29}.items():
        (folder := tmp_path / "eval_result" / task / "wamkit_policy/demo_clean" / name / "now").mkdir(parents=True)
        (folder / "_result.txt").write_text(f"Instruction Type: unseen\n\n{rate}")
    assert "29% (21% to 39%)" in wam(*words, f"--read={tmp_path / 'eval_result'}").stdout
