"""`wam eval`: the runner, on a made-up benchmark that starts at once, and Meta-World."""

import json
import os
import signal
import subprocess
import threading

import numpy as np
import psutil
import pytest
from made_models import make_model, make_spec
from scripted import Line, scripted_server
from support import ROOT, WAM, wam

from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.publish import Release, files_to_send
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EvalSettings
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy
from wamkit.pipeline.evaluation.benchmark import Episode, Scene
from wamkit.pipeline.evaluation.results import wilson
from wamkit.pipeline.evaluation.rollout import EpisodeRunner
from wamkit.pipeline.simulators.libero_plus import LiberoPlus
from wamkit.pipeline.simulators.metaworld import CAMERA
from wamkit.pipeline.simulators.metaworld_benchmark import GROUPS, MetaWorldBenchmark

FORWARD = np.ones((32, 1))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Evaluates on the line; gives the results, or the error."""

    def run(model, *words, status=0, out=tmp_path / "out"):
        assert main(["eval", str(model), "--benchmark=scripted:Line", f"--out={out}", "--workers=1", *words]) == status
        return capsys.readouterr().err if status else read(out)

    return run


@pytest.fixture
def walker():
    """A server that always walks forward, and the requests that it has had."""
    seen = []
    with scripted_server(lambda request: seen.append(request) or FORWARD, {"model_id": "walker"}) as url:
        yield url, seen


def read(out):
    return json.loads((out / "results.json").read_text())


def workers():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


def test_episodes_are_the_same_for_any_workers_parts_and_order(run, walker, tmp_path):
    url, seen = walker

    def requests():
        found = sorted((request["prompt"], request["state"][0], request["seed"]) for request in seen)
        seen.clear()
        return found

    whole, asked = run(url, "--tasks=walk,run", "--workers=2"), requests()
    assert [(row["outcome"], row["steps"]) for row in whole["outcomes"]] == [("success", 15), ("failure", 25)] * 2
    assert (whole["success_rate"], whole["episodes"], whole["interval"]) == (0.5, 4, list(wilson(2, 4)))
    assert [place for _, place, _ in asked] == [0, 10, 0, 10, 20] * 2
    assert len({seed for *_, seed in asked}) == len(asked)

    parts = ["eval", url, "--benchmark=scripted:Line", f"--out={tmp_path / 'parts'}", "--tasks=walk,run", "--workers=1"]
    assert main([*parts, "--part=1/2"]) == 0
    assert "2 of 4 episodes have not run" in run(url, *parts[3:], "--gather", status=1)
    assert main([*parts, "--part=0/2"]) == main([*parts, "--gather"]) == 0
    assert (read(tmp_path / "parts"), requests()) == (whole, asked)


def test_an_interrupted_evaluation_continues(run, tmp_path):
    seen = []

    def act(request):
        seen.append(request["prompt"])
        if len(seen) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait(0.3)
        return FORWARD

    with scripted_server(act) as url:
        assert "goes on" in run(url, status=75)
        assert not (tmp_path / "out/results.json").exists() and not workers()
        # Another model might be behind that address by now.
        assert "add --same-model" in run(url, status=1)
        assert run(url, "--same-model")["episodes"] == 2
        assert "has episodes with seed 0, not 1" in run(url, "--same-model", "--seed=1", status=1)
    assert seen.count("walk.flat.0") == 2


def test_a_crash_is_neither_a_failure_nor_a_hang_and_is_retried(run, walker, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", "raises dies")
    assert "run again to retry" in run(walker[0], "--tasks=all", "--trials=1", status=1)
    results = read(tmp_path / "out")
    assert (results["success_rate"], results["episodes"], results["crashed"]) == (1, 3, 2)
    assert "2 crashed" in results["title"]
    errors = {row["task"]: row["error"] for row in results["outcomes"] if row["outcome"] == "crash"}
    assert "OSError: no more contacts" in errors["raises"] and "SIGSEGV" in errors["dies"]

    monkeypatch.setenv("FAULTS", "hangs")
    assert "the simulator hung" in run(walker[0], "--tasks=hangs", "--timeout=2", status=1)
    assert not workers()
    monkeypatch.delenv("FAULTS")
    results = run(walker[0], "--tasks=all")
    assert (results["episodes"], results["crashed"]) == (10, 0)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.ones((32, 7)), "[steps, 1], not [32, 7]"),
        (np.ones((4, 1)), "use --replan 4"),
        (FORWARD * np.nan, "not finite"),
        ("forward", "no `actions`"),
    ],
)
def test_a_policys_fault_stops_the_evaluation_and_is_no_outcome(actions, message, run, tmp_path):
    with scripted_server(lambda _: actions) as url:
        assert message in run(url, status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tasks=wlak"], "did you mean walk?"),
        (["--groups=steep"], "choose from flat"),
        (["--replan=0"], "greater than 0"),
        (["--protocol=paper", "--seed=1"], "--protocol paper fixes"),
        (["--benchmark=metaworld", "--protocol=paper"], "no protocol for metaworld"),
        (["--benchmark=metaworld", "--max-steps=900"], "cannot lengthen an episode"),
        (["--jobs=4"], "add --cluster FILE"),
        (["--benchmark=robotwin"], "--read DIR"),
        (["--device=cpu"], "give the loading options to `wam serve`"),
    ],
)
def test_a_mistake_is_named(words, message, run, walker):
    assert message in run(walker[0], *words, status=1)


def test_someone_elses_results_are_left_alone(run, walker, tmp_path):
    (tmp_path / "results.json").write_text("{}")
    assert "not a wamkit results" in run(walker[0], status=1, out=tmp_path)
    assert read(tmp_path) == {}


def test_a_model_is_loaded_once_gets_normalised_states_and_is_named_in_the_results(run, tmp_path, monkeypatch):
    spec = make_spec(["front"], action_dim=1, state_dim=1)
    model = make_model(tmp_path, spec)
    loads, states = [], []
    load, act = Policy.from_pretrained, Policy.run
    monkeypatch.setattr(Policy, "from_pretrained", lambda *a, **k: loads.append(a) or load(*a, **k))
    monkeypatch.setattr(Policy, "run", lambda self, batch: states.extend(r.state for r in batch) or act(self, batch))
    results = run(model, "--tasks=all", "--workers=2", "--max-steps=5", "--seed=3", "--action-steps=1")
    assert len(loads) == 1
    # After the warm-up. Every episode starts at 0, and training saw −1 to 3.
    assert [float(state) for state in states[1:]] == [-0.5] * 10
    assert (results["weights_hash"], results["seed"]) == (read_model(model).config.weights_hash, 3)
    assert results["versions"]["numpy"] == np.__version__

    release = Release(str(model), "lab/walker", results=[str(tmp_path / "out/results.json")])
    assert (
        b"| line (tasks all; seed 3; max_steps 5; action_steps 1) | 0.0% | 10 |" in files_to_send(release)["README.md"]
    )
    # The same weights, read otherwise.
    other = make_model(tmp_path / "other", make_spec(["front"], action_dim=1, state_dim=1, action_shift=1))
    assert "has episodes with model_id" in run(other, "--max-steps=5", "--seed=3", status=1)
    assert "takes 4 action values" in run(model, "--benchmark=metaworld", status=1, out=tmp_path / "new")


def test_wilson_intervals_are_the_published_ones():
    """Newcombe (1998), "Two-sided confidence intervals for the single proportion", method 3."""
    published = {(81, 263): (0.2553, 0.3662), (15, 148): (0.0624, 0.1605), (0, 20): (0, 0.1611)}
    for counts, interval in published.items():
        assert wilson(*counts) == pytest.approx(interval, abs=5e-5)


@pytest.mark.parametrize("pieces", ["view 15 15 100 0 0 initstate 0", "table 4", "add 9", "moved level5 sample4"])
def test_file_names_reach_the_prompt_only_under_the_papers_protocol(pieces, monkeypatch):
    monkeypatch.setattr(LiberoPlus, "packages", ())
    clean = "pick up the black bowl from table center"
    for protocol, kind, expected in [("default", "clean", clean), ("paper", "raw", f"{clean} {pieces}")]:
        benchmark = LiberoPlus(EvalSettings(protocol=protocol))
        assert benchmark.instruction(f"{clean} {pieces}", "camera") == expected
        assert benchmark.rules["instructions"] == kind


def test_a_chatbots_lead_in_is_no_clean_instruction(monkeypatch):
    monkeypatch.setattr(LiberoPlus, "packages", ())
    lead_in = "Here are 20 variations of the given instruction while maintaining its core meaning"
    clean, raw = (LiberoPlus(EvalSettings(protocol=protocol)) for protocol in ("default", "paper"))
    assert clean.instruction(lead_in, "language").startswith("put both the alphabet soup")
    assert (raw.instruction(lead_in, "language"), clean.instruction("lift 2", "language")) == (lead_in, "lift 2")


def test_the_papers_protocol_needs_the_papers_mujoco(monkeypatch):
    monkeypatch.setattr("wamkit.pipeline.evaluation.benchmark.version", lambda _: "3.3.0")
    with pytest.raises(UserError, match=r"needs MuJoCo 3\.3\.2, not 3\.3\.0"):
        LiberoPlus(EvalSettings(protocol="paper")).episodes()


def test_the_papers_noise_is_asked_for_and_never_mixed_with_episodes_of_version_1(run, walker, tmp_path):
    url, seen = walker
    run(url, "--protocol=paper", "--trials=1")
    assert {(request["seed"], request["noise"]) for request in seen} == {(42, "torch")}
    for file in (tmp_path / "out").rglob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 1}))
    assert "with protocol paper-like, not paper" in run(url, "--protocol=paper", status=1)
    seen.clear()
    assert run(url, "--protocol=paper-like")["episodes"] == 2
    assert {(request["prompt"], request["seed"], "noise" in request) for request in seen} == {
        ("walk.flat.1", 42, False)
    }


def test_a_task_outside_the_groups_is_not_dropped(monkeypatch):
    monkeypatch.setattr(Line, "scenes", lambda _: [Scene("walk", "flat"), Scene("climb", "steep")])
    with pytest.raises(UserError, match="the task climb is in none of those --groups"):
        Line(EvalSettings(tasks="walk,climb", groups="flat")).episodes()


def test_make_eval_scores_the_model_that_make_train_leaves():
    done = subprocess.run(["make", "-n", "eval", "ARGS=--trials 2"], cwd=ROOT, capture_output=True, text=True)
    command = " ".join(done.stdout.replace("\\\n", "").split())
    assert "wam eval 'runs/tiny/model' --benchmark metaworld --out 'runs/tiny/model-metaworld' --trials 2" in command


@pytest.fixture(scope="module")
def window(osmesa):
    simulator = MetaWorldBenchmark(EvalSettings()).open(Scene("window-open", "clean"))
    yield simulator
    simulator.close()


def test_each_perturbation_changes_its_own_input_and_leaves_nothing_behind(window):
    def first_sight(group, trial=0):
        window.start(Episode(Scene("window-open", group), trial))
        images, state = window.observe()
        return images[CAMERA].tobytes(), state.tobytes(), window.instruction

    clean = first_sight("clean")
    seen = {group: first_sight(group) for group in GROUPS}
    changed = {group: [a != b for a, b in zip(sight, clean, strict=True)] for group, sight in seen.items()}
    expected = dict.fromkeys(["camera", "light", "background", "noise"], [True, False, False])  # noqa: RUF024
    assert changed == expected | {"clean": [False] * 3, "robot": [True, True, False], "language": [False, False, True]}
    assert {group: first_sight(group) for group in reversed(GROUPS)} == seen
    assert first_sight("clean", 1) != clean
    window.reset(0)  # The first demo of the bundled sample.
    assert window.image().tobytes() != clean[0]


def test_the_expert_succeeds_through_the_runner_and_only_its_looks_are_rendered(window, monkeypatch):
    renders, image = [], window.image
    monkeypatch.setattr(window, "image", lambda: renders.append(1) or image())
    monkeypatch.setattr(MetaWorldBenchmark, "open", lambda *_: window)
    with scripted_server(lambda _: np.tile(window.expert_action(), (32, 1))) as url:
        player = EpisodeRunner(MetaWorldBenchmark(EvalSettings(replan=2)), url, None, {})
        outcome = player.play(Episode(Scene("window-open", "clean"), 0), lambda _: None)
    assert (outcome.outcome, len(renders)) == ("success", (outcome.steps + 1) // 2)


def test_physics_that_blows_up_is_a_crash(window, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log.
    episode = Episode(Scene("window-open", "clean"), 0)
    window.start(episode)
    window._env.data.qvel[:] = 1e20
    with pytest.raises(FloatingPointError):
        window.advance(np.zeros(4), render=False)


def test_a_served_model_is_scored_on_metaworld_under_its_own_name(tmp_path, osmesa):
    model = make_model(tmp_path, make_spec([CAMERA], action_dim=4, state_dim=4, inputs={"fps": 80}))
    serve = [*WAM, "serve", model, "--port=0", "--action-steps=1"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            words = ["eval", url, "--tasks=door-open", "--trials=1", "--max-steps=20"]
            assert "door-open    0.0%  0 of 1" in wam(*words, "--out", tmp_path / "out").stdout
            for suffix in ["", *(f".{version}" for version in range(10))]:
                (tmp_path / f"libOSMesa.so{suffix}").touch()
            env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "MUJOCO_GL": "osmesa"}
            assert "apt install libosmesa6" in wam(*words, "--out", tmp_path / "dark", status=1, env=env).stderr
        finally:
            server.terminate()
    results = read(tmp_path / "out")
    assert read_model(model).config.identity(None, False, None, 1).items() <= results.items()
    assert results["title"].endswith("; action_steps 1)")
    assert {"metaworld", "mujoco"} < results["versions"].keys()
