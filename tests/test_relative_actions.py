"""Relative actions and quantile normalising, from the shards to a trained policy."""

import numpy as np
import pytest
import torch
from made_models import SIZES, make_model, make_spec, observe, policy_of
from made_shards import INPUTS
from support import DATA

import wamkit
from wamkit import Observation, Policy, UserError
from wamkit.configs.load import load_settings
from wamkit.configs.model import Architecture
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import RelativeActions, Scaling, Statistics
from wamkit.data_prep import shards
from wamkit.data_prep.shards import ShardSet, moments
from wamkit.launchers.cli import main
from wamkit.pipeline.data import window_sample
from wamkit.pipeline.data.batches import training_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.normalization import LIMIT, Normalizer, to_absolute, to_relative, widen_std
from wamkit.pipeline.data.relative import choose_pairs
from wamkit.pipeline.inference.observation import blank_observation
from wamkit.pipeline.inference.openpi_presets import LiberoPreset

NAMES = {"action_names": ("elbow", "wrist", "gripper"), "state_names": ("gripper", "wrist", "elbow")}
SPEED = np.array([0.5, -0.25])  # degrees a step
FRAMES = 40


def ramp(start, frames=FRAMES):
    """Two joints move steadily from `start`, one step behind their targets. Returns the actions and the states."""
    joints = start + SPEED * np.arange(frames + 1)[:, None]
    gripper = np.arange(frames) % 2
    return np.column_stack([joints[1:], gripper]), np.column_stack([gripper, joints[:-1, ::-1]])


def ramps(count=6):
    return [ramp(start) for start in np.random.default_rng(0).uniform(-150, 150, (count, 2))]


def store(folder, episodes, name="arm", names=NAMES):
    """Writes `episodes`, each its actions and its states, as one source of one 32×32 camera."""
    sizes = {"action_dim": episodes[0][0].shape[1], "state_dim": episodes[0][1].shape[1]}
    url = str(folder)
    source = shards.Source(name=name, fingerprint=name, tiles=[True], window_parts=1, text_parts=1, **sizes)
    shards.claim(url, {})
    with shards.TextWriter(url, source, 0) as part:
        part.add("move", torch.ones(1, 64, dtype=torch.bfloat16))
        part.close()()
    video = {"latents": torch.zeros(48, 3, 2, 2, dtype=torch.bfloat16), "frame_is_pad": torch.zeros(9, dtype=bool)}
    with shards.WindowWriter(url, source, 0) as part:
        for number, episode in enumerate(episodes):
            actions, states = map(np.float32, episode)
            part.begin(shards.EpisodeRecord(number, str(number), "move"), len(actions), actions, states)
            for frame, state in enumerate(states):
                steps = frame + np.arange(32)
                chunk = actions[steps.clip(max=len(actions) - 1)]
                values = {"actions": chunk, "action_is_pad": steps >= len(actions), "state": state}
                part.add(frame, "move", 0, video | {key: torch.tensor(value) for key, value in values.items()})
        part.close()()
    shards.commit(
        url, INPUTS.model_copy(update={"tiles": INPUTS.tiles[:1], "text_dim": 64, **sizes, **names}), [source]
    )
    return url


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return store(tmp_path_factory.mktemp("arm"), ramps())


@pytest.fixture(scope="module")
def deltas(tmp_path_factory):
    """A robot whose first two values are changes, and whose last is a target."""
    changes = np.random.default_rng(0).normal(0, 0.1, (3, 30, 3))
    episodes = [(np.column_stack([steps[:, :2], steps.cumsum(0)[:, 2]]), steps.cumsum(0)) for steps in changes]
    return store(tmp_path_factory.mktemp("deltas"), episodes, "cart", {})


def dataset(url, *overrides):
    return TrainingData(load_settings("tiny", [f"data.shards={url}", "data.validation_share=0", *overrides]).data, 0)


def epoch(data):
    spec = data.spec(Architecture())
    ((batch, _),) = training_batches(data, spec, 0, [range(data.epoch_size)], pin=False)
    return batch


def test_a_policy_that_learned_relative_actions_returns_absolute_ones(arm, tmp_path):
    words = [f"model.{key}={value}" for key, value in (SIZES | {"action_width": 32, "action_ffn": 64}).items()]
    words += [f"data.shards={arm}", f"run.dir={tmp_path}", "train.steps=120", "train.lr=1e-2", "launch.device=cpu"]
    words += ["data.relative_actions=all", "data.normalization=quantile", "validation.windows=8", "parallel.zero=0"]
    wamkit.train(load_settings("tiny", words))
    policy = Policy.from_pretrained(tmp_path)
    # No demo began at these poses.
    episodes = [ramp(np.array(start)) for start in ([100.0, -90.0], [-120.0, 60.0])]
    frames = {"front": np.full((32, 32, 3), 128, np.uint8)}
    chunks = policy.act_batch([Observation(frames, states[0], "move", 0) for _, states in episodes])
    for chunk, (actions, _) in zip(chunks, episodes, strict=True):
        # Staying at the state would be wrong by 6.2 degrees on average.
        assert np.abs(chunk - actions[:32])[:, :2].mean() < 3
    np.testing.assert_allclose(policy.imagine(frames, episodes[1][1][0], "move", 0)[0], chunks[1], atol=1e-3)
    assert main(["export", str(tmp_path), "--format=pt", f"--out={tmp_path / 'pt'}"]) == 1


def test_the_loader_gives_distances_from_the_state_and_the_summary_names_them(arm):
    data = dataset(arm, "data.relative_actions=all")
    assert "relative to the state: action[0] (elbow), action[1] (wrist)\n  absolute: action[2]" in data.describe()
    scaling = data.scaling()
    np.testing.assert_allclose([scaling.action.min, scaling.action.max], [[0.5, -8, 0], [16, -0.25, 1]], atol=1e-4)
    assert scaling.absolute_action == dataset(arm).scaling().action
    batch = epoch(data)
    distances = Normalizer(scaling.action, scaling.mode).unnormalize(batch.actions)[..., :2]
    steps = (~batch.action_is_pad).cumsum(1)  # The padding repeats the last target.
    np.testing.assert_allclose(distances, steps[..., None].numpy() * SPEED, atol=1e-4)


@pytest.mark.parametrize("mode", ["minmax", "meanstd", "quantile"])
def test_normalising_and_undoing_it_is_the_identity(mode):
    for seed in range(40):
        random = np.random.default_rng(seed)
        size = random.integers(1, 9)
        scale = 10.0 ** random.uniform(-2, 3, size)
        is_moving = random.random((50, 8, size)) < random.choice([0, 0.005, 1], size)  # constant, rare or common
        actions = torch.tensor(is_moving * random.normal(0, scale, is_moving.shape), dtype=torch.float32)
        chosen = random.permutation(size)[: random.integers(1, size + 1)].tolist()
        others = random.permutation(size)[: len(chosen)].tolist()
        states = torch.zeros(50, size)
        states[:, others] = torch.tensor(random.normal(0, scale[chosen], (50, len(chosen))), dtype=torch.float32)
        empty = Statistics(min=(), max=(), mean=(), std=())
        relative = RelativeActions(action_values=chosen, state_values=others, absolute=empty)
        targets = to_relative(actions, states, relative)
        rows = targets.flatten(0, 1).numpy()
        q01, q99 = np.percentile(rows, [1, 99], axis=0)
        statistics = widen_std(moments.statistics([moments.measure(rows)[None]], size))
        normalizer = Normalizer(statistics.model_copy(update={"q01": q01.tolist(), "q99": q99.tolist()}), mode)
        normalized = normalizer.normalize(targets, torch.inf)
        assert normalized.abs().max() <= LIMIT + 1e-3
        restored = to_absolute(normalizer.unnormalize(normalized), states, relative)
        assert ((restored - actions).abs().numpy() <= 1e-5 * scale + 1e-4).all(), seed


def test_quantiles_pass_over_outliers_and_still_reach_a_rarely_closed_gripper(tmp_path):
    actions = np.column_stack([np.linspace(-1, 1, 400), np.arange(400) == 200, np.full(400, 0.7)])
    actions[100, 0] = 4
    data = dataset(store(tmp_path, [(actions, actions)], names={}), "data.normalization=quantile")
    batch = epoch(data)
    joint, gripper, constant = batch.actions[~batch.action_is_pad].T
    np.testing.assert_allclose(np.percentile(joint, [1, 99]), [-1, 1], atol=1e-3)
    assert (gripper.unique().tolist(), constant.unique().tolist()) == ([0, 5], [0])
    np.testing.assert_allclose(np.percentile(batch.conditions.state[:, 0], [1, 99]), [-1, 1], atol=1e-3)


def test_values_are_paired_by_name_or_else_by_position():
    def pairs(chosen, action, state):
        sizes = {"action_dim": len(action), "state_dim": len(state)}
        names = {"action_names": tuple(filter(None, action)), "state_names": tuple(filter(None, state))}
        return choose_pairs(chosen, "arm", INPUTS.model_copy(update=sizes | names))

    assert pairs(["all"], ["a", "Gripper", "a"], ["x", "a", "a", "Gripper"]) == {0: 1, 2: 2}
    assert pairs(["all"], ["", ""], ["", ""]) == {0: 0, 1: 1}
    assert pairs(["all"], ["", ""], ["a", "jaw"]) == {0: 0}
    assert pairs(["arm:1", "other:0"], ["goal_a", "goal_b"], ["a", "b"]) == {1: 1}
    assert pairs(["all"], ["a"], []) == {}
    with pytest.raises(UserError, match=r"belongs to action\[1\] \(base\).*other values, 0 "):
        pairs(["all"], ["a", "base"], ["a", "b"])
    with pytest.raises(UserError, match="3 values without names"):
        pairs(["0"], ["", ""], ["", "", ""])


def test_actions_that_are_changes_already_are_refused_by_name(deltas):
    with pytest.raises(UserError, match=r"does not follow action\[0\], action\[1\]\. .*other values, 2 "):
        dataset(deltas, "data.relative_actions=all").scaling()
    assert dataset(deltas, "data.relative_actions=2").scaling().relative.action_values == (2,)


def test_an_offset_a_joint_at_rest_and_a_constant_are_accepted(tmp_path):
    random = np.random.default_rng(0)
    actions = np.column_stack([np.sin(np.arange(99) / 9), random.normal([1.2, 0], 1e-3, (99, 2)), np.zeros(99)])
    states = actions + random.normal([2, 0, 0, 0], 2e-3, actions.shape)
    moving = np.cos(np.arange(99)[:, None] / [7, 8, 9])
    url = store(tmp_path, [(np.hstack([actions, moving]), np.hstack([states, moving]))], names={})
    assert dataset(url, "data.relative_actions=all").scaling().relative.action_values == (0, 1, 2, 4, 5, 6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.relative_actions=elbo"], "did you mean elbow"),
        (["data.relative_actions=0,3"], "no action value is called '3'"),
        (["data.relative_actions=all", "data.zero_pad_actions=1"], r"action\[1\] for a change"),
        (["data.normalization=quantile", "data.protocol=paper"], "give data.protocol=default"),
    ],
)
def test_settings_that_cannot_work_are_refused(arm, overrides, message):
    with pytest.raises(UserError, match=message):
        dataset(arm, *overrides).scaling()


def test_each_robot_takes_the_values_that_apply_to_it(arm, deltas):
    both = f"[{arm}, {deltas}]"
    with pytest.raises(UserError, match="demos of cart"):
        dataset(both, "data.relative_actions=all").scaling()
    data = dataset(both, "data.relative_actions=elbow,cart:2")
    assert [data.scaling(robot).relative.action_values for robot in (0, 1)] == [(0,), (2,)]
    batch = epoch(data)
    alone = [(arm, "data.relative_actions=0"), (deltas, "data.relative_actions=2")]
    for robot, words in enumerate(alone):
        mixed = batch.actions[batch.conditions.robot == robot]
        assert torch.equal(mixed.unique(dim=0), epoch(dataset(*words)).actions.unique(dim=0))


def test_a_models_statistics_are_kept_only_for_the_same_relative_values(arm, tmp_path):
    words = ["data.relative_actions=all", "data.normalization=quantile"]
    architecture = make_spec().architecture
    spec = dataset(arm, *words).spec(architecture)
    given = f"data.statistics={make_model(tmp_path / 'relative', spec)}"
    fewer = store(tmp_path / "fewer", ramps(3))
    assert dataset(fewer, given, *words).scaling() == spec.scaling
    with pytest.raises(UserError, match=r"give data\.relative_actions=0,1,"):
        dataset(fewer, given).scaling()
    plain = make_model(tmp_path / "plain", dataset(arm).spec(architecture))
    with pytest.raises(UserError, match="no percentiles"):
        dataset(fewer, f"data.statistics={plain}", words[1]).scaling()


def test_a_quantile_model_acts_the_same_after_fast_wams_format(arm, tmp_path):
    spec = dataset(arm, "data.normalization=quantile").spec(make_spec().architecture)
    model = make_model(tmp_path / "quantile", spec)
    pt = tmp_path / "pt"
    assert main(["export", str(model), "--format=pt", f"--out={pt}"]) == 0
    files = [f"{pt}/model.pt", f"--stats={pt}/dataset_stats.json", f"--config={pt}/wamkit.yaml"]
    assert main(["import", *files, f"--out={tmp_path / 'back'}"]) == 0
    observation = blank_observation(spec, "reach")._replace(state=spec.scaling.state.max)
    first, second = (Policy.from_pretrained(folder).act(*observation) for folder in (model, tmp_path / "back"))
    np.testing.assert_allclose(second, first, rtol=1e-5, atol=1e-6)


def test_a_small_sample_takes_no_rare_movement_for_a_constant(tmp_path, monkeypatch):
    resting = [(np.full((60, 1), pose),) * 2 for pose in (0.0, 1.0, 2.0)]
    jump = (np.array([[0.0], [3.0]]),) * 2
    monkeypatch.setattr(window_sample, "SHARED_WINDOWS", 0)
    monkeypatch.setattr(window_sample, "FEWEST_WINDOWS", 6)
    data = dataset(store(tmp_path, [jump, *resting], names={}), "data.relative_actions=all")
    assert (data.scaling().action.std, data.scaling().action.max) == ((0,), (3,))


def test_the_sample_counts_a_windows_augmented_copies_once(tmp_path):
    def sampled(name, *overrides):
        sizes = ["prepare.tile_height=32", "prepare.tile_width=32", "prepare.stride=16", *overrides]
        stored = ShardSet(wamkit.prepare(DATA / "colours_v30", tmp_path / name, load_settings("tiny", sizes)).url)
        return window_sample.sample_windows(stored, [np.ones(len(stored.indexes[0].episodes), bool)], 10, 2)

    np.testing.assert_equal(sampled("copies", "prepare.augment=true", "prepare.copies=2"), sampled("plain"))


def test_acting_adds_the_unclamped_state_and_clips_to_the_absolute_range():
    plain = make_spec(["image", "wrist_image"])
    absolute = Statistics(min=[0] * 7, max=[2] * 7, mean=[1] * 7, std=[1] * 7)
    relative = RelativeActions(action_values=[0, 6], state_values=[3, 1], absolute=absolute)
    scaling = Scaling(**dict(plain.scaling) | {"relative": relative})
    spec = plain.model_copy(update={"scaling": scaling})
    observation = observe(spec)
    observation["state"][3] = 15  # The model reads this clamped.
    expected = policy_of(plain).act(**observation)
    expected[:, [0, 6]] += np.float32(observation["state"][[3, 1]])
    assert np.array_equal(policy_of(spec).act(**observation), expected)
    assert np.array_equal(policy_of(spec, clip=True).act(**observation), expected.clip(0, 2))
    assert LiberoPreset(spec, ServeSettings()).metadata() == {"converts_gripper": True}
