"""A model of several robots against each robot's ordinary model, and what a new run takes from an old one."""

import pytest
import torch
from made_models import make_model, make_run, make_spec, random_weights

from wamkit.checkpoints import cleanup, store
from wamkit.checkpoints.views import of_one_robot
from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec, RobotSpec
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.initial import resize_weight
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import load_weights, stored_shapes, weight_table
from wamkit.pipeline.training.initial_weights import open_initial_weights
from wamkit.pipeline.training.known_robots import END_LAYERS, KnownRobots
from wamkit.pipeline.training.schedule import learning_rate

SIZES = {"arm": (7, 8), "pair": (14, 14), "numb": (3, 0)}


def spec_of(sizes):
    own = {name: make_spec(action_dim=actions, state_dim=states) for name, (actions, states) in sizes.items()}
    robots = [RobotSpec(name=name, inputs=spec.inputs, scaling=spec.scaling) for name, spec in own.items()]
    return ModelSpec.of_robots(make_spec().architecture, robots)


def model_of(spec, weights):
    return load_weights(WorldActionModel.on_meta(spec), weights, torch.device("cpu"), torch.float32, "random")


def started(init, spec, **options):
    initial = open_initial_weights(init and str(init), spec, 11, **options)
    names = stored_shapes(weight_table(WorldActionModel.on_meta(spec)))
    return {name: initial.read(name) for name in names}, initial.summary


def own(weights, spec, number):
    return dict(of_one_robot(weights, number, spec.robots[number].inputs))


def ends(weights):
    return {name: weight for name, weight in weights.items() if name.startswith(END_LAYERS)}


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("number", range(3))
def test_a_robots_slice_has_the_loss_and_the_actions_of_the_whole(number):
    spec = spec_of(SIZES)
    weights = random_weights(spec)  # These are not zero in the padding, which must not matter.
    actions, states = list(SIZES.values())[number]
    whole, single = model_of(spec, weights), model_of(spec.of_robot(number), own(weights, spec, number))
    batch, noise = synthetic_batch(spec, 3, draws=2)
    cut_batch = batch._replace(
        actions=batch.actions[..., :actions],
        action_value_mask=batch.action_value_mask[:, :actions],
        conditions=batch.conditions._replace(state=batch.conditions.state[:, :states]),
    )
    cut_noise = noise._replace(action=noise.action[..., :actions])

    loss = FlowLoss(spec.architecture)
    for name, want in loss(single, cut_batch, cut_noise).items():
        torch.testing.assert_close(loss(whole, batch, noise)[name][number], want[number], rtol=1e-6, atol=0)
    current = batch.latents[:, :, :1]
    got = sample(whole, current, batch.conditions, noise.video, noise.action[:, 0]).actions[number]
    want = sample(single, current, cut_batch.conditions, noise.video, cut_noise.action[:, 0]).actions[number]
    torch.testing.assert_close(got[:, :actions], want, rtol=0, atol=1e-6)
    assert not got[:, actions:].any()


def test_each_slice_starts_as_that_robots_ordinary_layer():
    spec = spec_of(SIZES)
    weights, _ = started(None, spec)
    for number in range(3):
        assert_equal(own(weights, spec, number), started(None, spec.of_robot(number))[0])
    assert not weights["mixtures.action.head.weight"][0, 7:].any() and not weights["proprio_encoder.bias"][2].any()


def test_known_robots_keep_their_end_layers_and_new_ones_get_fresh_ones(tmp_path):
    old, new = spec_of(SIZES | {"twin": (7, 8)}), spec_of({"renamed": (14, 14), "other": (5, 2), "twin": (7, 8)})
    before = make_run(tmp_path / "run", old)
    after, summary = started(tmp_path / "run", new)
    assert_equal(own(after, new, 0), own(before, old, 1))
    assert_equal(ends(own(after, new, 1)), ends(started(None, new.of_robot(1))[0]))
    assert_equal(own(after, new, 2), own(before, old, 3))
    assert "renamed keeps the end layers of pair" in summary and "other is new" in summary
    assert_equal(started(tmp_path / "run", make_spec(), robot="twin")[0], own(before, old, 3))


def test_several_robots_start_from_a_model_of_one(tmp_path):
    make_model(tmp_path)
    spec = spec_of(SIZES)
    after, _ = started(tmp_path / "model", spec)
    assert_equal(own(after, spec, 0), started(tmp_path / "model", make_spec())[0])
    assert_equal(ends(own(after, spec, 1)), ends(started(None, spec.of_robot(1))[0]))


def test_the_action_expert_is_resized_from_a_model_of_video_alone(tmp_path):
    video = make_run(tmp_path / "run", make_spec(action_dim=0, state_dim=0, action_width=8))
    weights, _ = started(tmp_path / "run", make_spec())
    assert_equal({name: weights[name] for name in video}, video)
    got = weights["mixtures.action.blocks.0.ffn.0.weight"]
    assert_equal(got, resize_weight(video["mixtures.video.blocks.0.ffn.0.weight"], got.shape))


def test_only_the_statistics_that_no_longer_fit_are_measured_anew():
    old = make_spec(action_dim=4)
    # Yesterday each ran from -1 to 3. Now one is slightly wider, one far wider, one has moved, and one is constant.
    action = old.scaling.action.model_copy(update={"min": (-1.2, -9, 1, 2), "max": (3.1, 9, 5, 2)})
    new = old.model_copy(update={"scaling": old.scaling.model_copy(update={"action": action})})
    spec, (line,) = KnownRobots(old, new).keep_statistics()
    assert (spec.scaling.action.min, spec.scaling.action.max) == ((-1, -9, 1, 2), (3, 9, 5, 2))
    assert "action[1], action[2]" in line and "action[0]" not in line
    other_mode = new.model_copy(update={"scaling": new.scaling.model_copy(update={"mode": "meanstd"})})
    assert KnownRobots(old, other_mode).keep_statistics()[0] == other_mode


def test_a_frozen_video_expert_keeps_no_activations():
    spec = make_spec()
    model = model_to_train(spec, load_settings("tiny", ["model.freeze_video=true", "model.init=base"]))
    load_weights(model, random_weights(spec), torch.device("cpu"), torch.float32, "random")
    output = FlowLoss(spec.architecture).predict(model, *synthetic_batch(spec, 2))
    assert output.action_velocity.requires_grad and not output.video_velocity.requires_grad


def test_wsd_warms_up_stays_and_decays_to_its_final_share():
    schedule = ["train.lr=1", "train.schedule=wsd", "train.warmup_share=0.2", "train.decay_share=0.4"]
    train = load_settings("tiny", [*schedule, "train.final_lr_share=0.2"]).train
    rates = [learning_rate(train, step, 10) for step in range(1, 11)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])


def test_a_milestone_that_will_be_repeated_is_set_aside_and_an_unfinished_one_removed(tmp_path):
    make_run(tmp_path, step=3)
    for step in (2, 4, 6):
        folder = tmp_path / "milestones" / f"step-{step:08d}"
        folder.mkdir(parents=True)
        (folder / ("weights-00000.safetensors" if step == 6 else store.MANIFEST)).touch()
    cleanup.discard_unfinished(str(tmp_path))
    cleanup.set_aside_after(str(tmp_path), 3)
    assert {path.name for path in tmp_path.glob("milestones/*")} == {"step-00000002", "earlier-1-step-00000004"}
