"""Several action draws, and the zeros and queries ablations: in the model, across layouts, and in a model folder."""

import numpy as np
import pytest
import torch
from made_models import make_spec, observe, random_weights
from ranks import assert_agree, distance, job, launch, tensors_of

from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import read_model
from wamkit.pipeline import Policy
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import load_weights
from wamkit.pipeline.training.initial_weights import open_initial_weights
from wamkit.pipeline.training.metrics import read_metrics

QUERIES = "future_queries.weight"
VARIANTS = {
    "zeros": ["model.future=zeros"],
    "queries": ["model.future=queries", "train.action_draws=3"],
}
LAYOUTS = {"zero-3": ["parallel.zero=3"], "tensor-2": ["parallel.tensor=2", "parallel.zero=2"]}


def model_of(spec):
    return load_weights(WorldActionModel.on_meta(spec), random_weights(spec), torch.device("cpu"), torch.float32, "")


def gradients(model, loss):
    found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return {name: gradient for (name, _), gradient in zip(model.named_parameters(), found, strict=True)}


@pytest.mark.parametrize("settings", [{}, {"paradigm": "latent"}, {"future": "queries"}])
def test_draws_give_the_mean_of_single_draws(settings):
    spec = make_spec(layers=2, **settings)
    model, loss, (batch, noise) = model_of(spec), FlowLoss(spec.architecture), synthetic_batch(spec, 3, draws=4)
    batch.action_is_pad[0, 20:], batch.has_actions[1] = True, False
    singles = [noise._replace(action=noise.action[:, [m]], tau_action=noise.tau_action[:, [m]]) for m in range(4)]
    want = torch.stack([loss(model, batch, single)["total"] for single in singles]).mean(0)
    got = loss(model, batch, noise)["total"]
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0)
    got, want = gradients(model, got.mean()), gradients(model, want.mean())
    assert max(distance(got, {name: want[name]}) for name in want) < 1e-4


def test_further_draws_are_new_and_leave_the_rest_of_the_noise_as_it_was():
    (_, one), (_, four) = (synthetic_batch(make_spec(), 3, draws=draws) for draws in (1, 4))
    first = four._replace(action=four.action[:, :1], tau_action=four.tau_action[:, :1])
    torch.testing.assert_close(first, one, rtol=0, atol=0)
    assert four.tau_action.unique().numel() == four.action[:, :, 0, 0].unique().numel() == 12


@pytest.mark.parametrize(("future", "reads_it"), [("noise", True), ("zeros", False), ("queries", False)])
def test_only_noise_shows_the_actions_the_future(future, reads_it):
    spec = make_spec(layers=2, future=future, p=0)
    model, loss, (batch, noise) = model_of(spec), FlowLoss(spec.architecture), synthetic_batch(spec, 2)
    other = batch._replace(latents=torch.cat([batch.latents[:, :, :1], -batch.latents[:, :, 1:]], 2))
    first, second = loss(model, batch, noise), loss(model, other, noise._replace(video=-noise.video))
    assert not torch.equal(first["video"], second["video"])
    assert torch.equal(first["action"], second["action"]) != reads_it
    current, start = batch.latents[:, :, :1], noise.action[:, 0]
    acted = [sample(model, current, batch.conditions, video, start).actions for video in (noise.video, -noise.video)]
    assert torch.equal(*acted) != reads_it


@pytest.mark.parametrize("future", ["zeros", "queries"])
def test_acting_reads_the_slots_that_training_does(future):
    spec = make_spec(layers=2, future=future, action_steps=1)
    model, (batch, noise) = model_of(spec), synthetic_batch(spec, 2)
    _, velocity = model(batch.latents, noise.action, noise.tau_video, torch.ones(2, 1), batch.conditions)
    acted = sample(model, batch.latents[:, :, :1], batch.conditions, noise.video, noise.action[:, 0]).actions
    torch.testing.assert_close(acted, (noise.action - velocity)[:, 0])


def test_the_action_loss_alone_trains_the_queries():
    spec = make_spec(layers=2, future="queries")
    model, loss, inputs = model_of(spec), FlowLoss(spec.architecture), synthetic_batch(spec, 2)
    assert gradients(model, loss(model, *inputs)["action"].mean())[QUERIES].all()
    assert not gradients(model, loss(model, *inputs)["video"].mean())[QUERIES].any()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_run):
    folder = tmp_path_factory.mktemp("variants")
    common = [*small_run, "train.steps=4", "train.micro_batch=2", "validation.windows=2"]
    launch(1, [job(folder / name, *common, *words) for name, words in (VARIANTS | {"noise": []}).items()])
    jobs = [
        job(folder / f"{name}-{layout}", *common, *words, *split)
        for name, words in VARIANTS.items()
        for layout, split in LAYOUTS.items()
    ]
    launch(2, jobs)
    for name in (*VARIANTS, "noise"):
        export_model(str(folder / name), str(folder / f"{name}-model"))
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", VARIANTS)
def test_a_layout_agrees_with_one_process(runs, name, layout):
    assert_agree(runs / f"{name}-{layout}", runs / name)


def test_the_draws_reach_the_loss(runs):
    # Before any update the two differ only in their action losses, and those of one draw are far apart from three's.
    one, three = (read_metrics(str(runs / name))[0] for name in VARIANTS)
    assert one["loss_video"] == three["loss_video"]
    assert three["loss_action"] != pytest.approx(one["loss_action"], rel=0.01)


@pytest.mark.parametrize("name", VARIANTS)
def test_an_exported_model_acts_with_its_future(runs, name):
    policy, spec = Policy.from_pretrained(runs / f"{name}-model"), read_model(str(runs / f"{name}-model")).spec
    assert policy.model.architecture.future == name
    assert np.isfinite(policy.act(**observe(spec))).all()
    if name == "queries":
        assert torch.equal(policy.model.future_queries.weight, tensors_of(runs / name)[QUERIES])


@pytest.mark.parametrize(
    ("old", "new"), [("noise", "queries"), ("queries", "noise"), ("queries", "queries"), ("zeros", "noise")]
)
def test_fine_tuning_keeps_every_weight_that_both_models_have(runs, old, new):
    spec, stored = read_model(str(runs / f"{new}-model")).spec, tensors_of(runs / old)
    start = open_initial_weights(str(runs / f"{old}-model"), spec, seed=5)
    for name, tensor in random_weights(spec, seed=5).items():
        assert torch.equal(start.read(name), stored.get(name, tensor)), name
    assert (QUERIES in start.summary) == (new == "queries" != old)
