"""Runs and checkpoints opened as models, and models of several robots or of video alone."""

import json

import numpy as np
import pytest
import torch
from made_models import lively_weights, make_model, make_run, make_spec, observe, policy_of

import wamkit
from wamkit import Policy, UserError
from wamkit.checkpoints.folder import describe_model, read_model
from wamkit.checkpoints.publish import Release, files_to_send
from wamkit.configs.spec import ModelSpec, RobotSpec, Scaling, Statistics
from wamkit.launchers.cli import main
from wamkit.launchers.workflows.evaluation import Evaluation
from wamkit.launchers.workflows.model_source import ModelSource
from wamkit.pipeline.evaluation.results import Outcome
from wamkit.pipeline.model.batch import Conditions, pack_text
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.model.weights import load_weights

BF16 = ["train.precision=bf16"]
CANVAS = {"canvas": (32, 64)}


def robot(name, cameras, action_dim, state_dim, reach):
    spec = make_spec(cameras, action_dim, state_dim, CANVAS)
    action = Statistics(
        min=[-reach] * action_dim, max=[reach] * action_dim, mean=[0] * action_dim, std=[1] * action_dim
    )
    scaling = Scaling(mode="minmax", action=action, state=spec.scaling.state)
    return RobotSpec(name=name, inputs=spec.inputs, scaling=scaling)


ROBOTS = [robot("arm", ["a", "b"], 7, 3, 1), robot("small", ["c"], 2, 5, 100), robot("blind", ["c"], 4, 0, 10)]
LAB = ModelSpec.of_robots(make_spec().architecture, ROBOTS)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The run of three robots, and its whole export."""
    folder = tmp_path_factory.mktemp("lab")
    make_model(folder, LAB, weights=lively_weights(LAB))
    return folder


@pytest.mark.parametrize(("overrides", "precision"), [([], None), (BF16, None), (BF16, "fp32")])
def test_a_run_and_a_checkpoint_act_as_their_export(tmp_path, overrides, precision):
    model = make_model(tmp_path, overrides=overrides)
    observation = observe(make_spec())
    expected = Policy.from_pretrained(model, precision=precision).act(**observation)
    for url in (tmp_path / "run", tmp_path / "run/checkpoints/step-00000003"):
        assert np.array_equal(Policy.from_pretrained(url, precision=precision).act(**observation), expected)


def test_a_command_keeps_its_checkpoint_and_an_evaluation_refuses_the_next(tmp_path):
    spec = make_spec(["front"], 1, 1)
    run, out = str(tmp_path / "run"), str(tmp_path / "out")
    make_run(run, spec)
    evaluation = Evaluation(run, "scripted:Line", out, {}, False)
    before = Policy.from_pretrained(run).act(**observe(spec))
    evaluation.folder.add(Outcome(task="walk", group="flat", trial=0, outcome="success"))

    make_run(run, spec, step=4)
    assert not np.array_equal(Policy.from_pretrained(run).act(**observe(spec)), before)
    assert np.array_equal(evaluation.model.load().act(**observe(spec)), before)
    with pytest.raises(UserError, match="has episodes with checkpoint_step 3, not 4"):
        Evaluation(run, "scripted:Line", out, {}, False)
    assert Evaluation(f"{run}/checkpoints/step-00000003", "scripted:Line", out, {}, False).folder.has_finished_any()


def test_queued_evaluations_get_one_checkpoint_and_their_robot(lab, tmp_path, capsys):
    (tmp_path / "cluster.yaml").write_text("gpus: 0")
    words = ["eval", str(lab / "run"), "--robot=small", "--benchmark=scripted:Line", f"--out={tmp_path / 'out'}"]
    assert main([*words, f"--cluster={tmp_path / 'cluster.yaml'}", "--dry-run"]) == 0
    commands = [line for line in capsys.readouterr().out.splitlines() if "--same-model" in line]
    assert commands
    assert all("run/checkpoints/step-00000003 " in line and "--robot=small" in line for line in commands)


def test_only_an_export_is_published_and_it_takes_the_results_of_its_checkpoint(tmp_path):
    model = make_model(tmp_path)
    with pytest.raises(UserError, match="`wam export` makes one"):
        files_to_send(Release(str(tmp_path / "run"), "lab/model"))

    def card_with_results():
        results = ModelSource(str(tmp_path / "run"), {}).identity() | {"success_rate": 0.5, "episodes": 8}
        (tmp_path / "results.json").write_text(json.dumps(results))
        return files_to_send(Release(str(model), "lab/model", results=[str(tmp_path / "results.json")]))["README.md"]

    assert b"50.0%" in card_with_results()
    make_run(tmp_path / "run", weights=lively_weights(make_spec()))  # The same step, as after a rollback.
    with pytest.raises(UserError, match="other weights"):
        card_with_results()


@pytest.mark.parametrize("number", range(3))
def test_one_robots_model_gives_the_actions_of_the_whole_in_its_own_sizes_and_units(lab, tmp_path, number):
    name, inputs, scaling = dict(ROBOTS[number]).values()
    observation = observe(LAB.of_robot(number))
    policy = Policy.from_pretrained(wamkit.export(lab / "run", tmp_path / "a", robot=name))
    actions = policy.act(**observation)
    assert actions.shape == (32, inputs.action_dim)

    # The whole model is given the same sample, padded as the loader pads it.
    whole = load_weights(WorldActionModel.on_meta(LAB), lively_weights(LAB), torch.device("cpu"), torch.float32, "")
    request = policy.prepare(wamkit.Observation(**observation))
    current = torch.zeros(1, 48, 1, 2, 4)
    current[..., : 2 * len(inputs.tiles)] = policy.video.encode(request.image[None, :, None])
    state = torch.zeros(1, 5)
    state[:, : inputs.state_dim] = request.state
    text = pack_text([policy.executor.instructions.embedding(request.instruction).float()], [0], inputs.text_len)
    conditions = Conditions(*text, state, torch.tensor([inputs.state_dim > 0]), torch.tensor([number]))
    video_noise, own_noise = policy.noise(0)
    noise = torch.zeros(1, 32, 7)
    noise[..., : inputs.action_dim] = own_noise
    expected = sample(whole, current, conditions, video_noise[None], noise).actions[0, :, : inputs.action_dim]
    np.testing.assert_allclose(actions / scaling.action.max[0], expected, atol=1e-5)

    assert main(["export", str(lab / "model"), f"--robot={name}", f"--out={tmp_path / 'b'}"]) == 0
    assert read_model(tmp_path / "b").config.weights_hash == read_model(tmp_path / "a").config.weights_hash
    for url in (lab / "run", lab / "model", tmp_path / "a"):
        assert np.array_equal(Policy.from_pretrained(url, robot=name).act(**observation), actions)
    imagined_actions, video = policy.imagine(**observation)
    assert video.shape == (9, *inputs.image_size, 3)
    np.testing.assert_allclose(imagined_actions, actions, rtol=1e-4, atol=1e-4)


def test_the_padding_of_the_future_is_denoised_to_zero_as_in_training():
    spec = make_spec(["c"], inputs=CANVAS, paradigm="explicit", action_steps=4, video_shift=1)
    policy = policy_of(spec)
    seen = []
    policy.model.video.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, :, -2:, :, 2:].clone()))
    policy.act(**observe(spec))
    noise = policy.noise(0)[0][..., 2:]
    torch.testing.assert_close(seen, [tau * noise for tau in (1, 0.75, 0.5, 0.25)])


def test_the_whole_lists_its_robots_and_each_has_its_own_identity(lab, tmp_path):
    whole = str(lab / "model")
    assert {name: facts["action_dim"] for name, facts in describe_model(whole)["robots"].items()} == {
        "arm": 7,
        "small": 2,
        "blind": 4,
    }
    card = files_to_send(Release(whole, "lab/base"))["README.md"].decode()
    assert 'from_pretrained("lab/base", robot="arm")' in card
    assert "### Robot small" in card
    assert len({ModelSource(whole, {"robot": each.name}).identity()["model_id"] for each in ROBOTS}) == 3
    with pytest.raises(UserError, match=r"give robot=NAME .*arm, small, blind"):
        Policy.from_pretrained(whole)
    with pytest.raises(UserError, match="did you mean small"):
        Policy.from_pretrained(whole, robot="smal")
    with pytest.raises(UserError, match="not a model of several robots"):
        Policy.from_pretrained(make_model(tmp_path), robot="arm")

    wamkit.export(lab / "run", tmp_path / "one", robot="arm")
    for other in ("small", None):
        with pytest.raises(UserError, match="holds another model"):
            wamkit.export(lab / "run", tmp_path / "one", robot=other)


def test_fastwams_format_refuses_what_its_code_would_misread(lab, tmp_path, capsys):
    def export(run, *options):
        return main(["export", str(run), "--format=pt", f"--out={tmp_path / 'pt'}", *options]), capsys.readouterr().err

    assert "one of arm, small, blind" in export(lab / "run")[1]
    assert "latents padded" in export(lab / "run", "--robot=small")[1]
    assert export(lab / "run", "--robot=arm")[0] == 0


def test_a_model_of_video_alone_is_exported_and_described_but_cannot_act(tmp_path):
    model = make_model(tmp_path, make_spec(action_dim=0, state_dim=0), metrics=True)
    assert all(name.startswith("mixtures.video.") for name in read_model(model).tensors())
    assert describe_model(str(model))["video_only"]
    assert b"model.init=MODEL" in files_to_send(Release(str(model), "lab/video"))["README.md"]
    for url in (model, tmp_path / "run"):
        with pytest.raises(UserError, match=f"video alone.*model.init={url}"):
            Policy.from_pretrained(url)
