"""The real LIBERO and LIBERO-Plus. docs/evaluation.md says how to install them."""

import json
import os
import time
from collections import Counter
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
from made_models import make_model, make_spec
from PIL import Image
from scripted import scripted_server
from support import outside_data

from wamkit.configs.evaluation import EvalSettings
from wamkit.launchers.cli import main
from wamkit.pipeline.evaluation.benchmark import Episode, Scene
from wamkit.pipeline.evaluation.rollout import EpisodeRunner
from wamkit.pipeline.simulators import libero
from wamkit.pipeline.simulators.libero import NO_OP, SUITES, Libero
from wamkit.pipeline.simulators.libero_plus import LiberoPlus

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("libero"), reason="LIBERO is not installed")]
plus = pytest.mark.skipif(not find_spec("liberoplus"), reason="LIBERO-Plus is not installed")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    cameras = ["observation.images.image", "observation.images.wrist_image"]
    return make_model(tmp_path_factory.mktemp("libero"), make_spec(cameras))


def evaluate(model, out, *words):
    assert main(["eval", str(model), f"--out={out}", *words]) == 0
    return json.loads((out / "results.json").read_text())


def test_the_published_observation_is_reproduced(monkeypatch):
    published = np.load(outside_data("libero_reference_obs") / "observation.npz")
    monkeypatch.setattr(libero, "SETTLE_STEPS", 10)
    scene = Scene("libero_spatial:0", "libero_spatial")
    task = Libero(EvalSettings()).open(scene)
    task.start(Episode(scene, 0))
    images, state = task.observe()
    task.close()
    assert task.instruction == published["task_description"]
    np.testing.assert_allclose(state, published["state"], atol=1e-3)
    for camera, name in [("image", "full_image"), ("wrist_image", "wrist_image")]:
        image = np.asarray(Image.fromarray(images[camera]).resize((224, 224), Image.Resampling.LANCZOS), float)
        error, *turned = (np.abs(np.flip(image, axes) - published[name]).mean() for axes in [(), 0, 1, (0, 1)])
        print(camera, error, turned)
        assert error < min(turned) / 4


def test_the_runner_sees_what_the_papers_loop_sees_at_five_times_the_speed():
    """That loop renders every step, and plays a task's trials in order. The runner here begins with the second."""
    scene, steps = Scene("libero_spatial:0", "libero_spatial"), 400
    actions = np.random.default_rng(0).uniform(-0.3, 0.3, (steps, 7))
    chunks, seen = iter(actions.reshape(-1, 10, 7)), []
    benchmark = Libero(EvalSettings(protocol="paper"))
    with scripted_server(lambda request: seen.append(request) or next(chunks)) as url:
        player = EpisodeRunner(benchmark, url, None, {})
        player._simulator(scene).start(Episode(scene, 0))
        start = time.process_time()
        assert player.play(Episode(scene, 1), lambda _: None).steps == steps
        ours = time.process_time() - start
        player._simulator(scene).close()

    suite = import_module("libero.libero.benchmark").get_benchmark("libero_spatial")()
    sizes = {"camera_heights": 256, "camera_widths": 256}
    env = import_module("libero.libero.envs").OffScreenRenderEnv(
        bddl_file_name=suite.get_task_bddl_file_path(0), **sizes
    )
    env.seed(42)
    env.reset()
    start = time.process_time()
    env.reset()
    env.set_init_state(suite.get_task_init_states(0)[1])
    expected = [env.step(action)[0] for action in [*[NO_OP] * 30, *actions]][29:-1:10]
    theirs = time.process_time() - start
    env.close()

    for request, observation in zip(seen, expected, strict=True):
        assert request["seed"] == 42
        position, turn, fingers = (observation[name] for name in libero.STATE)
        turn = import_module("robosuite.utils.transform_utils").quat2axisangle(turn)
        assert np.array_equal(request["observation/state"], np.float32([*position, *turn, *fingers]))
        for camera, name in libero.CAMERAS.items():
            image = Image.fromarray(observation[name][::-1, ::-1]).resize((224, 224), Image.Resampling.BILINEAR)
            assert np.array_equal(request[f"observation/{camera}"], image)
    print(f"an episode: {ours:.1f} s of processor time, and {theirs:.1f} s rendering every step")
    assert theirs > 5 * ours


def test_a_scripted_policy_behind_a_plain_openpi_server_succeeds(tmp_path):
    """It lifts the bowl by its rim and sets it on the plate, knowing only where they stand in the first trial."""
    bowl, plate = np.array([-0.098, -0.009, 0.9]), np.array([0.062, -0.009, 0.9])
    rim, above = np.array([0, 0.045, 0.02]), np.array([0, 0, 0.12])
    route = [(bowl + rim + above, -1)] * 6 + [(bowl + rim, -1)] * 6 + [(bowl + rim, 1)] * 3
    route += [(bowl + rim + above, 1)] * 4 + [(plate + rim + above, 1)] * 6 + [(plate + rim + above / 10, 1)] * 6
    waypoints = iter(route)

    def act(request):
        assert request["prompt"] == "put the bowl on the plate"
        target, gripper = next(waypoints, (plate + rim + above, -1))
        move = np.clip(10 * (target - request["observation/state"][:3]), -1, 1)
        return np.tile([*move, 0, 0, 0, gripper], (5, 1))

    with scripted_server(act) as url:
        words = ["--benchmark=libero", "--tasks=libero_goal:8", "--trials=1", "--replan=5", "--max-steps=200"]
        assert evaluate(url, tmp_path, *words)["success_rate"] == 1


def test_a_tiny_model_completes_episodes_in_every_suite(model, tmp_path):
    tasks = ",".join(f"{suite}:2" for suite in SUITES)
    words = ["--benchmark=libero", f"--tasks={tasks}", "--trials=1", "--max-steps=15", "--workers=1"]
    results = evaluate(model, tmp_path, *words)
    assert {row["group"]: row["steps"] for row in results["outcomes"]} == dict.fromkeys(SUITES, 15)
    assert {"hf-libero", "robosuite", "mujoco"} < results["versions"].keys()


@plus
def test_the_groups_have_their_published_sizes_and_clean_instructions_are_liberos():
    benchmark = LiberoPlus(EvalSettings())
    scenes = benchmark.scenes()
    sizes = {"camera": 1599, "robot": 1550, "language": 1537, "noise": 1601, "layout": 1525, "light": 1142}
    assert Counter(scene.group for scene in scenes) == sizes | {"background": 1076}
    assert benchmark.has_total(set(scenes)) and not benchmark.has_total(set(scenes[1:]))
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    variants, originals = (import_module(f"{kind.module}.benchmark").task_maps for kind in (LiberoPlus, Libero))
    tasks = [task for suite in SUITES for task in variants[suite].values()]
    pairs = [(task.language, scene.group) for task, scene in zip(tasks, scenes, strict=True)]
    clean = {benchmark.instruction(*pair) for pair in pairs if pair[1] != "language"}
    assert clean == {task.language for suite in SUITES for task in originals[suite].values()}


def last_of(group):
    """The last of the layout group moves an object; the first would add one, from LIBERO-Plus's own assets."""
    scenes = LiberoPlus(EvalSettings()).scenes()
    return [scene for scene in scenes if scene.group == group and scene.task.startswith("libero_goal")][-1]


@plus
def test_a_tiny_model_completes_episodes_in_each_group_that_needs_only_liberos_assets(model, tmp_path):
    groups = {"camera", "robot", "language", "noise", "layout"}
    tasks = [last_of(group).task for group in groups]
    results = evaluate(
        model, tmp_path, "--benchmark=libero-plus", f"--tasks={','.join(tasks)}", "--max-steps=15", "--workers=1"
    )
    assert results["groups"].keys() == groups
    assert (results["success_rate"], results["episodes"], results["instructions"]) == (None, 5, "clean")
    assert not any(character.isdigit() for row in results["outcomes"] for character in row["instruction"])


@plus
def test_each_kind_of_sensor_noise_reaches_the_policy():
    scene = last_of("noise")
    task = LiberoPlus(EvalSettings(protocol="paper")).open(scene)
    assert " view 0 0 100 0 0 initstate 0 noise " in task.instruction
    task.start(Episode(scene, 0))
    images = {}
    for task._wrapper.noise in (0, 5, 15, 25, 35, 45):
        task.advance(np.array(NO_OP), render=True)
        images[task._wrapper.noise] = task.observe()[0]["image"]
    task.close()
    clean = images.pop(0).astype(float)
    assert all(image.dtype == np.uint8 and np.abs(image - clean).mean() > 2 for image in images.values())
