"""Constant, rare and far-out values, in training and in acting."""

import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from made_models import make_model, make_spec, observe, policy_of
from made_shards import INPUTS, add_source, plan, window, write_text
from support import DATA, wam

from wamkit.checkpoints import store
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.model import Architecture
from wamkit.configs.spec import Scaling, Statistics
from wamkit.data_prep import shards
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy
from wamkit.pipeline.data.batches import training_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.normalization import Normalizer
from wamkit.pipeline.data.splits import assign_roles
from wamkit.pipeline.training.resume import plan_session


def chunks_of(actions):
    steps = np.arange(len(actions))[:, None] + np.arange(32)
    return actions[steps.clip(max=len(actions) - 1)]


def store_episodes(folder, episodes):
    """Each is its actions [frames, 3]. The state is the last two of those values."""
    url, source = str(folder), plan("demos", 1)
    shards.claim(url, {})
    write_text(url, source, ["a"])
    with shards.WindowWriter(url, source, 0) as part:
        for number, actions in enumerate(np.float32(episode) for episode in episodes):
            part.begin(shards.EpisodeRecord(number, str(number), "a"), len(actions), actions, actions[:, 1:])
            for frame, chunk in enumerate(chunks_of(actions)):
                values = {"actions": torch.tensor(chunk), "state": torch.tensor(actions[frame, 1:])}
                part.add(frame, "a", 0, window(0, number, frame, len(actions)) | values)
        part.close()()
    shards.commit(url, INPUTS, [source])
    return url


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """An arm that moves, a joint that only jitters, and a gripper that is closed in 1% of the frames."""
    actions = np.stack([np.linspace(-1, 1, 100), 0.7 + 1e-6 * (np.arange(100) % 2), np.arange(100) == 40], 1)
    return store_episodes(tmp_path_factory.mktemp("rare"), [actions])


def dataset(preset, url, *overrides):
    words = [f"data.shards={url}", "data.workers=0", "data.validation_share=0", *overrides]
    return TrainingData(load_settings(preset, words).data, 0)


def epoch(data, scaling):
    spec = data.spec(Architecture(), measure=False).model_copy(update={"scaling": scaling})
    ((batch, _),) = training_batches(data, spec, 0, [range(data.epoch_size)], pin=False)
    return batch


def test_a_rare_action_is_trained_toward_its_true_value_and_a_constant_is_inert(rare):
    data = dataset("aloha", rare)
    scaling = data.scaling()
    batch = epoch(data, scaling)
    assert Normalizer(scaling.action, "meanstd").unnormalize(batch.actions)[..., 2].max() == pytest.approx(1)
    assert batch.actions.abs().max() == pytest.approx(5) and batch.conditions.state.max() == pytest.approx(5)
    assert not batch.actions[..., 1].any() and not batch.conditions.state[:, 0].any()
    assert scaling.action.std[0] == pytest.approx(np.linspace(-1, 1, 100).std())
    assert "held so in acting: action[1], state[0]" in data.describe() and "clamped" not in data.describe()


def test_given_statistics_clamp_no_target(rare, tmp_path):
    narrow = {"min": [-1, 0, 0], "max": [1, 1, 1], "mean": [0, 0, 0], "std": [1, 1, 0.1]}
    content = {"action": narrow, "state": {name: row[1:] for name, row in narrow.items()}}
    content = {part: {"default": {f"global_{k}": v for k, v in rows.items()}} for part, rows in content.items()}
    (tmp_path / "stats.json").write_text(json.dumps(content))
    data = dataset("aloha", rare, f"data.statistics={tmp_path / 'stats.json'}")
    assert epoch(data, data.scaling()).actions.max() == pytest.approx(10)


def test_the_papers_presets_clamp_and_say_so(rare):
    data = dataset("robotwin", rare)
    scaling = data.scaling()
    assert Normalizer(scaling.action, "meanstd").unnormalize(epoch(data, scaling).actions)[..., 2].max() < 0.6
    assert "clamped to ±5 after normalising: action[2] in 1 episodes, state[1] in 1 episodes" in data.describe()


def test_a_stored_run_trains_with_the_rule_that_it_began_with(rare):
    data = dataset("aloha", rare)
    action = Statistics(min=[-1, 0.7, 0], max=[1, 0.700001, 1], mean=[0, 0.7, 0.01], std=[1, 1e-6, 0.1])
    stored = store.read_run(str(DATA / "run_v1")).spec.scaling
    batch = epoch(data, stored.model_copy(update={"mode": "meanstd", "action": action, "state": data.scaling().state}))
    assert batch.actions[..., 2].max() == 5 and batch.actions[..., 1].max() > 0.9


def test_the_papers_statistics_weight_episodes_equally_over_padded_chunks(tmp_path):
    generator = np.random.default_rng(0)
    episodes = [np.float32(generator.normal(frames, 3, (frames, 3)).cumsum(0)) for frames in (5, 33, 70)]
    scaling = dataset("robotwin", store_episodes(tmp_path, episodes)).scaling()
    parts = [(scaling.action, list(map(chunks_of, episodes))), (scaling.state, [e[:, None, 1:] for e in episodes])]
    for got, values in parts:
        means = np.stack([each.mean(0, np.float64) for each in values])
        variances = np.stack([each.var(0, np.float64, ddof=1) for each in values])
        mean = means.mean((0, 1))
        assert got.mean == pytest.approx(mean)
        assert got.std == pytest.approx(np.sqrt((variances + (means - mean) ** 2).mean((0, 1))))


def test_statistics_can_come_from_a_model_that_fits(rare, tmp_path):
    spec = make_spec(action_dim=3, state_dim=2)
    scaling = dataset("tiny", rare, f"data.statistics={make_model(tmp_path / 'fits', spec)}").scaling()
    assert (scaling.action, scaling.state) == (spec.scaling.action, spec.scaling.state)
    locked = spec.scaling.action.model_copy(update={"min": (-1, -1, 0), "max": (1, 1, 0)})
    spec = spec.model_copy(update={"scaling": spec.scaling.model_copy(update={"action": locked})})
    with pytest.raises(UserError, match=r"action\[2\] is 0 to 1 in the shards and 0 to 0 there"):
        dataset("tiny", rare, f"data.statistics={make_model(tmp_path / 'locked', spec)}").scaling()


def robot(mode="minmax", low=(-0.3, 0.2, 0.25, 0), high=(0.3, 0.6, 0.25, 0.001), **inputs):
    """By default: two axes that move, a joint that never does, and one that hardly does."""
    low, high = np.array(low), np.array(high)
    seen = Statistics(min=list(low), max=list(high), mean=list((low + high) / 2), std=list((high - low) / 4))
    spec = make_spec(action_dim=4, state_dim=4, inputs=inputs)
    return spec.model_copy(update={"scaling": Scaling(mode=mode, action=seen, state=seen)})


@pytest.mark.parametrize("mode", ["minmax", "meanstd"])
def test_a_joint_that_never_moved_is_held_and_its_reading_changes_nothing(mode):
    policy = policy_of(robot(mode))
    acts = [policy.act(**observe(policy.spec) | {"state": [0, 0.4, 0.25 + off, 0]}) for off in (0, 1e-6, 30)]
    assert (acts[0][:, 2] == 0.25).all() and acts[0][:, 0].std() > 0.01
    assert np.array_equal(acts[0], acts[1]) and np.array_equal(acts[0], acts[2])


@pytest.mark.parametrize("mode", ["minmax", "meanstd"])
@pytest.mark.parametrize("factor", [1000, 100, 180 / np.pi])
def test_a_state_in_other_units_is_refused_by_name(mode, factor):
    policy = policy_of(robot(mode, state_names=("x", "y", "lift", "neck")))
    with pytest.raises(UserError, match=r"state\[1\] \(y\) is .* \(seen: 0.2 to 0.6\).*units"):
        policy.act(**observe(policy.spec) | {"state": factor * np.array([0, 0.4, 0.25, 0])})
    policy = policy_of(robot(mode, factor * np.array([-1, 0.2, 0.5, 0]), factor * np.array([1, 0.6, 0.9, 1])))
    with pytest.raises(UserError, match=r"state\[1\] is 0.4 .* state\[2\] is 0.7"):
        policy.act(**observe(policy.spec) | {"state": [0, 0.4, 0.7, 0.5]})


def test_a_state_a_little_outside_the_data_acts_and_clamping_is_reported_once(caplog):
    policy = policy_of(robot())
    for state in ([0.5, 0.9, 0.25, 0], [0, -0.6, 0.25, 0], [0, 0, 0, 0], [0, 0.4, 0.25, 0.5], [0, 0.4, 0.25, 0.6]):
        assert np.isfinite(policy.act(**observe(policy.spec) | {"state": state})).all()
    assert caplog.text.count("is clamped") == 1 and "state[3] is 0.5" in caplog.text


def test_a_stored_model_refuses_other_units_too():
    policy = Policy.from_pretrained(DATA / "model_v1")
    with pytest.raises(UserError, match="far outside the training data"):
        policy.act(**observe(policy.spec) | {"state": [1e5, 1e5, 1e5]})


def lit(rows=slice(None), columns=slice(None)):
    frame = np.zeros((224, 224, 3), np.uint8)
    frame[rows, columns] = 90
    return frame


@pytest.mark.parametrize("frame", [lit(slice(28, 196)), lit(columns=slice(49, 174))])
def test_padded_frames_are_refused_unless_training_had_them(frame, tmp_path):
    model, seen = make_model(tmp_path), observe(make_spec())
    seen["images"]["wrist"] = frame
    with pytest.raises(UserError, match="wrist is padded with black bars"):
        Policy.from_pretrained(model).act(**seen)
    assert Policy.from_pretrained(model, allow_padding=True).act(**seen).shape == (32, 7)


def test_a_dark_scene_is_no_padding():
    policy, seen = policy_of(make_spec()), observe(make_spec())
    fisheye = lit() * (np.hypot(*np.mgrid[-111.5:112, -111.5:112] * [[[1.3]], [[1]]]) < 112)[..., None]
    lamp, dead_rows, night = lit(slice(30, 194), slice(30, 194)), lit(slice(1, 223)), lit(slice(0))
    for frame in (fisheye, lamp, dead_rows, night, lit(slice(112, None)), lit(slice(20, 150))):
        assert policy.act(**seen | {"images": {"front": frame, "wrist": frame}}).shape == (32, 7)


def test_the_tiny_encoders_take_no_folder(tmp_path, capsys):
    assert main(["replay", str(DATA / "model_v1"), "sample", f"--out={tmp_path}/a.png", f"--encoders={tmp_path}"]) == 1
    assert "no folder stands in" in capsys.readouterr().err


def test_each_step_counts_the_targets_that_the_papers_protocol_clamps(rare, tmp_path, small_run):
    words = [*small_run, f"data.shards={rare}", "data.normalization=meanstd", "train.steps=1", "train.global_batch=100"]
    wam("train", *words, "data.protocol=paper", f"run.dir={tmp_path}")
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["clamped_actions"] == 32


def test_a_run_resumes_on_a_split_that_a_new_run_would_not_get(tmp_path):
    add_source(tmp_path / "shards", "varied", [(f"instruction {n}", 2) for n in range(6)])
    settings = load_settings("tiny", [f"data.shards={tmp_path / 'shards'}", f"run.dir={tmp_path / 'run'}"])

    def as_format_1(*arguments, **options):
        return assign_roles(*arguments, **options | {"format_1": True})

    with patch("wamkit.pipeline.data.dataset.assign_roles", as_format_1):
        run = plan_session(settings).run
    assert plan_session(settings).run.data_fingerprint != run.data_fingerprint
    store.commit(settings.run.dir, store.CheckpointManifest(run=run, progress=store.Progress(step=1), files={}))
    assert plan_session(settings).run.data_fingerprint == run.data_fingerprint
