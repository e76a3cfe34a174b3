"""The LeRobot plugin. The slow tests run LeRobot's own commands, from its environment."""

import json
import os
import re
import runpy
import shlex
import subprocess
import tomllib
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from made_models import make_spec, policy_of
from servers import daemon, wait_for
from support import ROOT, unavailable, wam

from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import Statistics
from wamkit.pipeline import Policy
from wamkit.pipeline.inference.server import Server
from wamkit_client import ClientError

PLUGIN = ROOT / "clients/lerobot_policy_wamkit"
BIN = ROOT / ".venv/lerobot/bin"
JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
FRAME = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
# Importing the package would import LeRobot.
split_batch = runpy.run_path(str(PLUGIN / "lerobot_policy_wamkit/batches.py"))["split_batch"]


def test_a_batch_becomes_the_cameras_own_frames():
    frames = np.stack([FRAME, 255 - FRAME])
    images = torch.from_numpy(frames).permute(0, 3, 1, 2) / 255
    batch = {"observation.images.top": images, "observation.images.spare": images, "observation.state": torch.eye(2)}
    first, second = split_batch(batch | {"task": ["go", ""]}, ["top"], has_state=True)
    assert list(first.images) == ["top"] and first.images["top"].dtype == np.uint8
    assert np.array_equal([first.images["top"], second.images["top"]], frames)
    assert (first.instruction, second.instruction, second.state.tolist()) == ("go", None, [0, 1])
    assert split_batch(batch | {"task": "go"}, ["observation.images.top"], has_state=False)[1][1:] == (None, "go")
    with pytest.raises(ClientError, match=r"needs \['observation.images.wrist'\].*--rename_map"):
        split_batch(batch, ["top", "wrist"], has_state=True)
    with pytest.raises(ClientError, match="between 0 and 1"):
        split_batch(batch | {"observation.images.top": 2 * images - 1}, ["top"], has_state=True)


def test_the_plugin_has_the_name_that_lerobot_imports_and_needs_this_client():
    plugin, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (PLUGIN, PLUGIN.with_name("wamkit_client"))
    )
    assert plugin["name"].startswith("lerobot_policy_") and (PLUGIN / plugin["name"] / "__init__.py").exists()
    assert f"{client['name']}=={client['version']}" in plugin["dependencies"]


def ranged_policy(cameras, low, high, names=(), fps=30, **architecture):
    size = len(low)
    values = Statistics(min=low, max=high, mean=np.add(low, high) / 2, std=np.subtract(high, low) / 4)
    inputs = {"fps": fps, "action_names": names, "state_names": names}
    spec = make_spec(cameras, size, size, inputs, **architecture)
    scaling = spec.scaling.model_copy(update={"action": values, "state": values})
    return policy_of(spec.model_copy(update={"scaling": scaling}), clip=True)


def arm_policy(**options):
    """Its joints are in the reverse of the robot's order, and its camera has another name."""
    centres = 10.0 * np.arange(6)[::-1]
    return ranged_policy(["top"], centres - 4, centres + 4, [f"{joint}.pos" for joint in JOINTS[::-1]], **options)


@contextmanager
def recorded(policy):
    """Serves `policy`, and yields the address with what the server has been sent and has answered."""
    server = Server(policy.spec, ServeSettings(port=0, max_batch=1))
    log = SimpleNamespace(url=server.url, observations=[], chunks=[])
    with server.running(policy):
        observation, reply = server.adapter.observation, server.adapter.reply

        def observe(message):
            log.observations.append(seen := observation(message))
            return seen

        server.adapter.observation = observe
        server.adapter.reply = lambda actions: log.chunks.append(actions) or reply(actions)
        yield log


def command_in(page, start, url=""):
    """The words of the manual's command that begins with `start`."""
    text = (ROOT / "docs" / page).read_text().replace("\\\n", " ").replace("ws://127.0.0.1:8000", url)
    return shlex.split(re.search(f"^{start} .*", text, re.MULTILINE)[0])


class LeRobot:
    def __init__(self, folder):
        self.folder = folder
        np.save(folder / "frame.npy", FRAME)
        files = {"FRAME": "frame.npy", "GOALS": "goals.jsonl", "HF_HOME": "home"}
        self.environment = os.environ | {name: str(folder / file) for name, file in files.items()}
        self.environment |= {"PYTHONPATH": str(ROOT / "tests"), "HF_HUB_OFFLINE": "1", "SDL_VIDEODRIVER": "dummy"}

    def on_stand_in(self, command, url=""):
        """The guide's command, with small frames, and with ports that could never be a real arm's."""
        text = shlex.join(command_in("so-101.md", command, url)).replace("/dev/", f"{self.folder}/")
        words = shlex.split(text.replace("640, height: 480", "64, height: 48"))
        return [*words, "--robot.discover_packages_path=so101_stand_in", "--play_sounds=false"]

    def run(self, command, *words, status=0):
        options = {"cwd": self.folder, "env": self.environment, "stdin": subprocess.DEVNULL, "timeout": 300}
        done = subprocess.run([BIN / command, *words], capture_output=True, text=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr

    def goals(self):
        lines = (self.folder / "goals.jsonl").read_text().splitlines()
        return np.float32([[json.loads(line)[joint] for joint in JOINTS] for line in lines])


@pytest.fixture
def lerobot(tmp_path):
    if not (BIN / "lerobot-eval").exists():
        unavailable("LeRobot is not installed; run make .venv/lerobot/.installed")
    return LeRobot(tmp_path)


RENAME = '--rename_map={"observation.images.front": "observation.images.top"}'


@pytest.mark.slow
def test_lerobot_eval_completes_episodes(lerobot):
    with recorded(ranged_policy(["observation.image"], [0, 0], [512, 512], fps=10)) as server:
        lerobot.run(*command_in("robot-client.md", "lerobot-eval", server.url), "--output_dir=out")
    assert json.loads((lerobot.folder / "out/eval_info.json").read_text())["overall"]["n_episodes"] == 2
    assert len(server.chunks) == 2 * 300 / 10
    assert server.observations[0].instruction.startswith("Push the T-shaped block")
    # An action is a target for the pusher. So each one ends near its own last targets, and not the other's.
    places = np.reshape([seen.state for seen in server.observations], (30, 2, 2))[1:]
    targets = np.reshape(server.chunks, (30, 2, 32, 2))[:-1, :, 8:10].mean(2)
    assert np.abs(places - targets).mean() < 0.5 * np.abs(places - targets[:, ::-1]).mean()


@pytest.mark.slow
def test_an_arm_that_waits_gets_each_joints_own_actions(lerobot):
    with recorded(arm_policy()) as server:
        words = lerobot.on_stand_in("lerobot-rollout", server.url)
        lerobot.run(*(word for word in words if not word.startswith("--inference")), "--duration=3", RENAME)
    first = server.observations[0]
    assert np.array_equal(first.images["top"], FRAME) and first.instruction == "put the cube in the bowl"
    assert first.state.tolist() == [50, 40, 30, 20, 10, 0]
    assert np.array_equal(lerobot.goals()[:30, ::-1], np.concatenate([chunk[:10] for chunk in server.chunks[:3]]))


@pytest.mark.slow
def test_in_real_time_the_prefix_is_what_the_arm_executes_and_a_lost_server_ends_the_run(lerobot):
    log = lerobot.folder / "log"
    with ExitStack() as serving:
        server = serving.enter_context(recorded(arm_policy(max_delay=10)))
        command, *words = lerobot.on_stand_in("lerobot-rollout", server.url)
        with daemon([BIN / command, *words, "--duration=0", RENAME], log, env=lerobot.environment) as process:
            wait_for(lambda: len(server.chunks) > 20 or process.poll() is not None, 300, "LeRobot to start")
            serving.close()
            assert process.wait(60) == 1 and "ServerLost" in log.read_text(), log.read_text()
    goals = lerobot.goals()[:, ::-1]
    for seen, chunk in list(zip(server.observations, server.chunks, strict=False))[1:15]:
        prefix = seen.prev_chunk_left_over
        assert seen.inference_delay == len(prefix) > 0 and np.array_equal(chunk[: len(prefix)], prefix)
        assert any(np.array_equal(goals[tick : tick + len(prefix)], prefix) for tick in range(len(goals)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "word", "message"),
    [
        ({"fps": 15}, "--duration=1", "give --fps=15"),
        ({}, "--inference.rtc.mode=guided", "give --inference.rtc.mode=trained"),
        ({}, "--policy.n_action_steps=33", "should be 1 to 32"),
        ({}, "--task=", "has no `prompt`"),
    ],
)
def test_mistakes_stop_the_run_before_the_arm_leaves_its_pose(lerobot, options, word, message):
    (lerobot.folder / "goals.jsonl").touch()
    with recorded(arm_policy(max_delay=10, **options)) as server:
        assert message in lerobot.run(*lerobot.on_stand_in("lerobot-rollout", server.url), word, RENAME, status=1)
    assert all(np.allclose(goal, 10 * np.arange(6)) for goal in lerobot.goals())


@pytest.mark.slow
def test_the_so_101_guide(lerobot):
    short = ["--dataset.num_episodes=3", "--dataset.episode_time_s=2", "--dataset.reset_time_s=0"]
    lerobot.run(*lerobot.on_stand_in("lerobot-record"), *short)
    settings = (ROOT / "docs/so-101.md").read_text().split("```yaml\n")[1].split("```")[0]
    (lerobot.folder / "cube.yaml").write_text(settings.replace("simple-wam", "tiny"))
    small = ["train.steps=3", "validation.windows=4", "prepare.tile_height=32", "prepare.tile_width=32"]
    small.append("model.action_steps=1")  # On busy cores, ten steps would take longer than `max_delay`.
    wam(*command_in("so-101.md", "wam run")[1:], *small, cwd=lerobot.folder)
    (lerobot.folder / "goals.jsonl").unlink()
    with recorded(Policy.from_pretrained(lerobot.folder / "runs/cube/model", clip=True)) as server:
        wam(*command_in("so-101.md", "wam replay", server.url)[1:], cwd=lerobot.folder)
        server.observations.clear()
        lerobot.run(*lerobot.on_stand_in("lerobot-rollout", server.url), "--duration=3")
    assert (lerobot.folder / "replay.png").exists() and len(lerobot.goals()) > 60
    assert len(server.observations) > 3 and all(seen.inference_delay for seen in server.observations[1:])
