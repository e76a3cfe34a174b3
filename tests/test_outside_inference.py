"""Benchmarks and serve presets of a user's own, beginning with the examples in docs/extending."""

import json
import re
import sys
from contextlib import closing
from importlib import import_module

import av
import numpy as np
import pytest
from made_models import make_model, make_spec
from scripted import Line, Walker, scripted_server
from support import ROOT

from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EvalSettings
from wamkit.configs.serve import ServeSettings
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy
from wamkit.pipeline.evaluation.benchmark import BENCHMARKS, Episode, Scene
from wamkit.pipeline.evaluation.rollout import EpisodeRunner
from wamkit.pipeline.inference.adapter import ClientAdapter
from wamkit.pipeline.inference.client import RemotePolicy, build_request
from wamkit.pipeline.inference.presets import SERVE_PRESETS, PlainPreset, ServePreset, require_client_methods
from wamkit.pipeline.inference.server import Server
from wamkit.pipeline.simulators.libero import Libero

SPEC = make_spec(["front"], action_dim=2, state_dim=2)
FRAME = np.full((8, 8, 3), 99, np.uint8)
WALK = Episode(Scene("walk", "flat"), 0)


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """The docs' two modules, in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    for page, module in {"benchmarks": "reach", "serve-presets": "my_arm"}.items():
        text = (ROOT / f"docs/extending/{page}.md").read_text()
        (tmp_path / f"{module}.py").write_text(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1])
    yield
    for module in ("reach", "my_arm"):
        sys.modules.pop(module, None)


def play(benchmark, videos=None):
    with scripted_server(lambda _: np.ones((32, 1))) as url:
        return EpisodeRunner(benchmark, url, None, videos or {}).play(WALK, lambda _: None)


def test_ours_are_registered_under_their_own_names():
    for point, names in [
        (BENCHMARKS, ["libero", "libero-plus", "metaworld"]),
        (SERVE_PRESETS, ["aloha", "droid", "libero", "plain"]),
    ]:
        assert [point.load(name, "test").name for name in names] == names


def test_the_documented_benchmark_is_solved_by_its_expert_and_recorded_under_its_own_name(examples, tmp_path):
    def expert(request):
        pixels = np.argwhere(request["images"]["front"][..., 1] == 255)
        goal = (pixels.mean(0) + 1 - 32) / 30
        return np.tile(2 * (goal - request["state"]), (32, 1))

    with scripted_server(expert) as url:
        assert main(["eval", url, "--benchmark=reach:Reach", "--out=out", "--workers=1"]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert (results["title"], results["benchmark"], results["successes"]) == ("reach", "reach", 20)
    assert not any("reach:Reach" in file.read_text() for file in (tmp_path / "out").rglob("*.json"))


@pytest.mark.parametrize(
    ("base", "attributes", "message"),
    [
        (Line, {"name": None}, "Mine must set `name`"),
        (Line, {"name": "my_lab:Mine"}, "Mine must set `name`"),
        (Line, {"name": "Libero_Plus"}, "which is wamkit's own"),
        (Libero, {}, "which is wamkit's own"),
        (Line, {"action_dim": None}, "must set `action_dim`"),
        (Line, {"packages": "numpy"}, "should be a list of names"),
        (Line, {"packages": ["wamkit-absent"]}, "run: pip install wamkit-absent"),
        (Line, {"preset": "plane"}, "did you mean plain"),
        (Line, {"scenes": lambda _: ["walk"]}, "a list of wamkit.Scene"),
        (Line, {"scenes": lambda _: [Scene("../walk")]}, "has the task '../walk'"),
        (Line, {"scenes": lambda _: [Scene("walk", "all")]}, "has the group 'all'"),
        (Line, {"scenes": lambda _: [Scene("walk:1"), Scene("walk-1")]}, "would share their files"),
        (Line, {"open": lambda *_: None}, "should return a wamkit.Simulator"),
    ],
)
def test_a_faulty_benchmark_is_named(base, attributes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        benchmark = type("Mine", (base,), attributes | {"__module__": __name__})(EvalSettings())
        benchmark.episodes()
        play(benchmark)


@pytest.mark.parametrize("protocol", ["paper", "paper-like"])
def test_the_papers_protocol_is_refused_by_default(examples, protocol):
    with pytest.raises(UserError, match="no protocol for reach"):
        BENCHMARKS.load("reach:Reach", "--benchmark")(EvalSettings(protocol=protocol))


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("max_steps", None, "must set `max_steps`"),
        ("start", lambda *_: None, "must set `instruction`"),
        ("observe", lambda _: {"front": FRAME}, "should return (images, state)"),
        ("observe", lambda _: ({"front": FRAME / 255}, None), "front as uint8 [height, width, 3], not float64"),
        ("observe", lambda _: ({"front": FRAME.T}, None), "not uint8 [3, 8, 8]"),
        ("observe", lambda _: ({"front": FRAME}, np.zeros((1, 1))), "the state as a NumPy vector"),
        ("advance", lambda *_: (None, 0.0, False, False, {}), "as True or False, not tuple"),
    ],
)
def test_a_faulty_simulator_is_named(attribute, value, message, monkeypatch):
    monkeypatch.setattr(Walker, attribute, value)
    with pytest.raises(UserError, match=re.escape(message)):
        play(Line(EvalSettings()))


def test_cameras_of_unlike_and_odd_sizes_are_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(Walker, "observe", lambda _: ({"front": FRAME[:7], "wrist": FRAME[:5, :5]}, None))
    play(Line(EvalSettings()), {WALK: str(tmp_path / "walk.mp4")})
    with av.open(str(tmp_path / "walk.mp4")) as video:
        assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(8, 14)] * 2


def test_the_documented_preset_converts_for_its_robot_and_for_a_simulator(examples, tmp_path, monkeypatch):
    policy = Policy.from_pretrained(make_model(tmp_path, SPEC))
    state = np.array([0.5, 0.25])
    want = policy.act({"front": FRAME}, state, "go", seed=3)
    server = Server(SPEC, ServeSettings(port=0, preset="my_arm:MyArm"))
    with server.running(policy), closing(RemotePolicy(server.url)) as robot:
        assert robot.metadata["preset"] == "my-arm"
        reply = robot.infer({"rgb": FRAME, "pose_mm": 1000 * state, "task": "go", "seed": 3})
        assert np.array_equal(reply["targets_mm"], 1000 * want)
        with pytest.raises(UserError, match="looks for the key 'pose_mm', and the request has rgb, task"):
            robot.infer({"rgb": FRAME, "task": "go"})
        with pytest.raises(UserError, match="'my-arm', which is not installed here"):
            robot.act({"front": FRAME}, state, "go")

        reach = import_module("reach").Reach
        monkeypatch.setattr(reach, "preset", "my_arm:MyArm")
        runner = EpisodeRunner(reach(EvalSettings()), server.url, None, {})
        request = build_request(runner.benchmark.preset_class, {"front": FRAME}, state, "go", 3)
        np.testing.assert_allclose(runner._request_actions(request)[0], want, rtol=1e-6)


def test_a_client_imports_nothing_that_a_server_names(examples):
    with (
        scripted_server(lambda _: np.ones((32, 2)), {"preset": "my_arm:MyArm"}) as url,
        closing(RemotePolicy(url)) as remote,
        pytest.raises(UserError, match="not installed here"),
    ):
        remote.act({"front": FRAME}, np.zeros(2), "go")
    assert "my_arm" not in sys.modules


@pytest.mark.parametrize(
    ("base", "attributes", "message"),
    [
        (ServePreset, {}, "Mine must set `name`"),
        (PlainPreset, {}, "which is wamkit's own"),
        (ServePreset, {"name": "mine", "action_dim": 3}, "is for 3 action and 2 state values"),
        (ServePreset, {"name": "mine", "metadata": lambda _: {"preset": "plain"}}, "cannot replace `preset`"),
        (ServePreset, {"name": "mine", "metadata": lambda _: {"joints": {1}}}, "cannot hold a set"),
        (ServePreset, {"name": "mine", "decode_request": lambda *_: None}, "decode_request() should return a dict"),
        (ServePreset, {"name": "mine", "encode_reply": lambda _, a: a}, "encode_reply() should return a dict"),
        (ServePreset, {"name": "mine", "encode_reply": lambda _, a: {"actions": a}}, "decode_reply too"),
    ],
)
def test_a_faulty_preset_is_named(base, attributes, message, monkeypatch):
    preset = type("Mine", (base,), attributes)
    monkeypatch.setitem(globals(), "Mine", preset)
    with pytest.raises(UserError, match=re.escape(message)):
        adapter = ClientAdapter(SPEC, ServeSettings(preset=f"{__name__}:Mine"))
        adapter.observation({"images": {"front": FRAME}, "prompt": "go"})
        adapter.reply(np.zeros((32, 2)))
        require_client_methods(preset)
