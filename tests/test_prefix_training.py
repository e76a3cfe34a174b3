"""`model.max_delay`: the model, the noise, the loss and the sampler with a clean prefix of actions."""

import logging

import pytest
import torch
from made_models import KINDS, lively_weights, make_spec
from ranks import assert_agree, assert_same_bits, job, launch

import wamkit
from wamkit.checkpoints.folder import describe_model
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.pipeline.model.flow import draw_noise, prefix_mask
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.objective import Objective
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import load_weights
from wamkit.pipeline.training.checked_objective import CheckedObjective

PLAIN, DELAYED = make_spec(), make_spec(max_delay=6)


def model_of(spec):
    return load_weights(WorldActionModel.on_meta(spec), lively_weights(spec), torch.device("cpu"), torch.float32, "")


def test_a_model_without_it_stores_nothing_new():
    assert "max_delay" not in PLAIN.model_dump_json()
    assert DELAYED.model_dump()["architecture"]["max_delay"] == 6
    assert load_settings("tiny").model_dump()["model"]["max_delay"] == 0


def test_delays_are_uniform_and_depend_on_the_seed_and_the_number_alone():
    batch, _ = synthetic_batch(make_spec(["one"]), 700, tokens=1)
    plain, noise = (draw_noise(spec.architecture, batch, 3, range(700)) for spec in (PLAIN, DELAYED))
    assert plain.is_prefix is None and all(map(torch.equal, plain.tensors(), noise.tensors()))
    delays = noise.is_prefix.sum(1)
    assert noise.is_prefix.equal(prefix_mask(delays, 32))
    assert delays.bincount().tolist() == pytest.approx([100] * 7, abs=30)

    wider, _ = synthetic_batch(make_spec(action_dim=3), 20)
    assert draw_noise(DELAYED.architecture, wider, 3, range(50, 70), 2).is_prefix.equal(noise.is_prefix[50:70])
    assert not draw_noise(DELAYED.architecture, wider, 4, range(50, 70)).is_prefix.equal(noise.is_prefix[50:70])


def test_the_prefix_is_clean_and_the_loss_is_the_mean_of_the_rest():
    batch, noise = synthetic_batch(DELAYED, 3, draws=2)
    noise = noise._replace(is_prefix=prefix_mask([0, 2, 6], 32))
    batch.action_is_pad[1, 20:] = True
    loss = FlowLoss(DELAYED.architecture)
    output = loss.predict(model_of(DELAYED), batch, noise)
    for row, (delay, end) in enumerate([(0, 32), (2, 20), (6, 32)]):
        for actions in (output.noised_actions, output.predicted_actions):
            assert (actions[row] == batch.actions[row]).all((0, 2)).tolist() == [k < delay for k in range(32)]
        error = (output.action_velocity[row] - noise.action[row] + batch.actions[row])[:, delay:end].square()
        want = (error.mean((1, 2)) * loss.action_tau_weight(noise.tau_action[row])).mean()
        torch.testing.assert_close(loss.losses(batch, output)["action"][row], want)


@torch.no_grad()
def test_the_prefix_has_the_time_of_clean_data_and_the_rest_their_own():
    batch, noise = synthetic_batch(PLAIN, 3, draws=2)
    plain, delayed = model_of(PLAIN), model_of(DELAYED)

    def velocity(model, tau, *is_prefix):
        return model(batch.latents, noise.action, noise.tau_video, tau, batch.conditions, *is_prefix)[1]

    noised, clean = velocity(plain, noise.tau_action), velocity(plain, 0 * noise.tau_action)
    torch.testing.assert_close(velocity(delayed, noise.tau_action), noised)
    mixed = velocity(delayed, noise.tau_action, prefix_mask([0, 32, 5], 32))
    torch.testing.assert_close(mixed[0], noised[0])
    torch.testing.assert_close(mixed[1], clean[1])
    is_nearer_clean = (mixed - clean)[2].norm(dim=(0, 2)) < (mixed - noised)[2].norm(dim=(0, 2))
    assert is_nearer_clean.tolist() == [k < 5 for k in range(32)]
    with pytest.raises(ValueError, match="max_delay"):
        velocity(plain, noise.tau_action, prefix_mask([0, 1, 2], 32))


@pytest.mark.parametrize("kind", KINDS)
def test_the_sampler_holds_the_prefix_and_continues_from_it(kind):
    spec = make_spec(max_delay=6, **KINDS[kind])
    model, (batch, noise) = model_of(spec), synthetic_batch(spec, 2)
    is_prefix = prefix_mask([0, 4], 32)

    def chunk(prefix, is_prefix):
        start = noise.action[:, 0].clone()
        start[1, :4] = prefix
        return sample(model, batch.latents[:, :, :1], batch.conditions, noise.video, start, is_prefix=is_prefix).actions

    first, second = chunk(0.5, is_prefix), chunk(-0.5, is_prefix)
    assert (first[1, :4] == 0.5).all() and (first[1, 4:] != second[1, 4:]).all()
    torch.testing.assert_close(first[0], chunk(0.5, None)[0])


class IgnoresThePrefix(Objective):
    def __call__(self, model, batch, noise):
        _, velocity = model(batch.latents, noise.action, noise.tau_video, noise.tau_action, batch.conditions)
        return {"total": velocity.square().mean((1, 2, 3))}


class OneRank:
    def gather_objects(self, item):
        return [item]


def test_an_objective_that_ignores_the_prefix_cannot_train_a_model_that_promises_one():
    def total(objective, spec):
        checked = CheckedObjective(objective(spec.architecture), "train.objective=mine", OneRank())
        return checked(model_of(spec), *synthetic_batch(spec, 2))["total"]

    assert total(IgnoresThePrefix, PLAIN).requires_grad and total(FlowLoss, DELAYED).requires_grad
    with pytest.raises(UserError, match="never gives the model is_prefix"):
        total(IgnoresThePrefix, DELAYED)


def test_fine_tuning_adds_it_to_a_model_without_it(small_run, tmp_path, caplog):
    def train(name, *words):
        words = [*small_run, f"run.dir={tmp_path / name}", "train.steps=1", "parallel.zero=0", *words]
        wamkit.train(load_settings("tiny", words))
        return describe_model(str(tmp_path / name))

    assert "max_delay" not in train("plain")
    with caplog.at_level(logging.INFO, "wamkit"):
        assert train("tuned", f"model.init={tmp_path / 'plain'}", "model.max_delay=8")["max_delay"] == 8
    assert "reinitialised: nothing" in caplog.text and "model.max_delay: 0 → 8" in caplog.text
    for name, words, message in [
        ("plain", ["model.max_delay=8"], "was trained with other settings"),
        ("long", ["model.max_delay=32"], "leaves nothing to predict"),
        ("video", ["model.max_delay=8", "data.video_only=all"], "model.max_delay would have no effect"),
    ]:
        with pytest.raises(UserError, match=message):
            train(name, *words)


@pytest.mark.slow
def test_every_layout_trains_the_same_model_and_resumes_it(small_run, tmp_path):
    layouts = {
        "zero-1-loader-process": ["parallel.zero=1", "data.workers=1"],
        "zero-2-offload-compiled": ["parallel.zero=2", "parallel.offload=true", "train.compile=true"],
        "zero-3-recompute": ["parallel.zero=3", "train.activation_checkpointing=true"],
        "tensor-2": ["parallel.tensor=2"],
    }
    common = [*small_run, "model.max_delay=10", "train.action_draws=2", "train.steps=10", "train.micro_batch=2"]
    jobs = [job(tmp_path / name, *common, *words, backend="aot_eager") for name, words in layouts.items()]
    jobs += [job(tmp_path / "resumed", *common, *layouts["tensor-2"], stop_after=step) for step in (4, None)]
    launch(1, [job(tmp_path / "one", *common, "train.micro_batch=8")])
    launch(2, jobs)
    for name in layouts:
        assert_agree(tmp_path / name, tmp_path / "one")
    assert_same_bits(tmp_path / "resumed", tmp_path / "tensor-2")
