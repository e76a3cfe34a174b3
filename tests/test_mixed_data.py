"""Runs on several robots, on video alone, on augmented copies and on filtered episodes."""

import shutil
from collections import Counter
from contextlib import closing

import pytest
import torch
from made_robots import add_robot, values_of
from torch.utils._pytree import tree_leaves

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError
from wamkit.configs.model import Architecture
from wamkit.configs.spec import Encoders
from wamkit.data_prep.shards.facts import EpisodeFacts, write_facts
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.pipeline.data.batches import training_batches, validation_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.normalization import Normalizer

# By the mark in their latents: the robot's number, its action and state sizes, and the size of its latents.
ROBOTS = {1: (0, 3, 2, (2, 4)), 3: (1, 5, 0, (4, 2)), 4: (2, 2, 4, (2, 2)), 5: (0, 3, 2, (2, 4))}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One shard set with two further robots in it, and a second set of its first robot."""
    folder = tmp_path_factory.mktemp("lab")
    add_robot(folder / "a", "arm", 1)
    add_robot(folder / "a", "clips", 2, (0, 0))
    add_robot(folder / "a/robots/both", "two_arms", 3, (5, 0), (64, 32), details={"robot": "both"}, fps=50)
    add_robot(folder / "a/robots/small", "small", 4, (2, 4), (32, 32))
    add_robot(folder / "b", "later", 5)
    return [str(folder / "a"), str(folder / "b")]


def dataset(shards, version=None, **values):
    return TrainingData(DataSettings(**{"shards": shards, "workers": 0, **values}), 0, version)


def epoch(data, number=0):
    numbers = range(number * data.epoch_size, (number + 1) * data.epoch_size)
    ((batch, _),) = training_batches(data, data.spec(Architecture()), 0, [numbers], pin=False)
    return batch


def validation(data, robot=None):
    ((batch, _),) = validation_batches(data, data.spec(Architecture()), [range(data.validation_size(robot))], robot)
    return batch


def places(batch):
    """(mark, episode, frame, copy) of each sample."""
    return [tuple(place) for place in batch.latents[:, :4, 0, 0, 0].int().tolist()]


def episodes(batch):
    return {place[:2] for place in places(batch)}


def marks(batch):
    return Counter(mark for mark, *_ in places(batch))


@pytest.mark.parametrize("mode", ["minmax", "meanstd"])
def test_each_sample_is_normalised_and_padded_as_its_own_robots(lab, mode):
    data = dataset(lab, normalization=mode)
    spec, batch = data.spec(Architecture()), epoch(data)
    assert data.robots == ("arm", "both", "small") == tuple(robot.name for robot in spec.robots)
    assert (spec.inputs.action_dim, spec.inputs.state_dim) == (5, 4)
    assert {robot.inputs.canvas for robot in spec.robots} == {(64, 64)}
    ranges = [(robot.scaling.action.min[0], robot.scaling.action.max[0]) for robot in spec.robots]
    assert ranges == [(100, 503.375), (300, 303.375), (400, 403.375)]
    assert len(set(places(batch))) == 80
    for row, (mark, episode, frame, _) in enumerate(places(batch)):
        robot, action_dim, state_dim, (height, width) = ROBOTS.get(mark, (0, 0, 0, (2, 4)))
        scaling = spec.robots[robot].scaling
        actions, state, visible = torch.zeros(32, 5), torch.zeros(4), torch.zeros(4, 4, dtype=torch.bool)
        if action_dim:
            raw = torch.from_numpy(values_of(mark, episode, 4, action_dim))[(frame + torch.arange(32)).clamp(max=3)]
            actions[:, :action_dim] = Normalizer(scaling.action, mode).normalize(raw)
            assert batch.action_value_mask[row].tolist() == [value < action_dim for value in range(5)]
        if state_dim:
            raw = torch.from_numpy(values_of(mark, episode, 4, state_dim))[frame]
            state[:state_dim] = Normalizer(scaling.state, mode).normalize(raw)
        visible[:height, :width] = True
        assert torch.equal(batch.actions[row], actions) and torch.equal(batch.conditions.state[row], state)
        assert (batch.conditions.robot[row], batch.conditions.has_state[row]) == (robot, state_dim > 0)
        assert torch.equal(batch.visible[row], visible)
        assert torch.equal(batch.latents[row, -1], visible.bfloat16().expand(3, 4, 4))
    assert "robot arm: 40.0% of the samples, from arm, later; 3 action and 2 state values" in data.describe()


def test_a_worker_reads_remote_and_local_sets_through_one_cache(lab, s3, tmp_path):
    add_robot(s3, "later", 5)
    remote = dataset([lab[0], s3], workers=1, cache_gb=0.1, cache_dir=str(tmp_path))
    pairs = zip(tree_leaves(epoch(remote)), tree_leaves(epoch(dataset(lab))), strict=True)
    assert all(torch.equal(*pair) for pair in pairs) and list(tmp_path.glob("wamkit-*/ranges/*"))


def test_each_robot_has_validation_and_few_shot_demos_of_its_own(lab):
    data = dataset(lab, validation_share=0.01, demos_per_task=2)
    trained = episodes(epoch(data))
    assert Counter(ROBOTS[mark][0] for mark, _ in trained if mark != 2) == {0: 2, 1: 2, 2: 2}
    for robot in range(3):
        held = validation(data, robot)
        assert data.holds_out(robot) and held.conditions.robot.tolist() == [robot] * 4
        assert len(episodes(held)) == 1 and not episodes(held) & trained


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        ({"weights": {"both": 3, "small": 0.5}}, [16, 16, 48, 8, 16]),
        ({"weights": {"robot:arm": 2, "later": 0.25}}, [32, 16, 16, 16, 8]),
        ({"held_out": "robot:arm,both"}, [0, 16, 0, 16, 0]),
        ({"held_out": "arm"}, [0, 16, 16, 16, 16]),
    ],
)
def test_settings_name_robots_and_a_sources_name_means_the_source(lab, values, counts, caplog):
    seen = marks(epoch(dataset(lab, **values)))
    assert [seen[mark] for mark in range(1, 6)] == counts
    assert ("write robot:arm" in caplog.text) == (values.get("held_out") == "arm")


def test_a_robot_without_demos_is_no_robot_of_the_model(lab):
    data = dataset(lab, video_only="small", held_out="both")
    spec, batch = data.spec(Architecture()), epoch(data)
    assert data.robots == ("arm",) and not spec.robots
    assert (spec.inputs.action_dim, spec.inputs.state_dim, spec.inputs.canvas) == (3, 2, (32, 64))
    is_small = batch.latents[:, 0, 0, 0, 0] == 4
    assert is_small.sum() == 16 and not (batch.has_actions | batch.conditions.has_state)[is_small].any()
    assert not batch.conditions.robot.any() and not batch.conditions.state[is_small].any()


def test_a_resumed_run_reads_the_sets_that_it_began_on_wherever_they_are(lab, tmp_path):
    begun, alone = dataset(lab), dataset(lab[1])
    assert (begun.version, alone.version) == ({"arm": 2, "two_arms": 1, "small": 1, "later": 1}, 1)
    a, b = (shutil.copytree(url, str(tmp_path / name)) for url, name in zip(lab, "xy", strict=True))
    add_robot(f"{a}/robots/added", "added", 6, (7, 1))
    add_robot(f"{a}/robots/small", "more", 7, (2, 4), (32, 32))
    add_robot(f"{b}/robots/other", "other", 8, (7, 1))
    resumed = dataset([b, a], begun.version)
    assert (resumed.fingerprint, places(epoch(resumed))) == (begun.fingerprint, places(epoch(begun)))
    assert dataset(b, 1).fingerprint == alone.fingerprint != dataset(b).fingerprint
    for urls, version, message in (
        ([a], begun.version, "began on a shard set that holds later"),
        ([a, b, f"{b}/robots/other"], begun.version, "did not begin on .*other"),
        ([b, a], 1, "began on one shard set"),
    ):
        with pytest.raises(UserError, match=message):
            dataset(urls, version)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"horizon": 16}, "prepare.horizon: 32 and 16"),
        ({"prompt": "do {task}"}, "prepare.prompt"),
        ({"encoders": Encoders(name="wan")}, "prepare.encoders"),
        ({"name": "later"}, "both hold a source named later"),
        ({"details": {"robot": "later"}, "fps": 5}, "different robots that are both named later"),
    ],
)
def test_sets_that_cannot_be_trained_together_are_refused(lab, tmp_path, other, message):
    add_robot(tmp_path, **{"name": "other", "mark": 9, **other})
    with pytest.raises(UserError, match=message):
        dataset([lab[1], str(tmp_path)])


def test_a_given_name_keeps_alike_robots_apart_and_a_set_comes_once(lab, tmp_path):
    add_robot(tmp_path, "other", 9, details={"robot": "twin"})
    assert dataset([lab[1], str(tmp_path)]).robots == ("later", "twin")
    with pytest.raises(UserError, match="small twice"):
        dataset([lab[0], f"{lab[0]}/robots/small/"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"zero_pad_actions": [0]}, "mean something else on each of arm, both, small"),
        ({"held_out": "bot"}, "did you mean both"),
        ({"held_out": "both", "weights": {"both": 2}}, "names both, of which nothing is trained on"),
        ({"held_out": "robot:arm,both,small"}, "no windows with actions.*data.video_only=all"),
        ({"video_only": "all", "held_out": "pick"}, "no windows to train on"),
        ({"video_only": "all", "video_share": 0.5}, "video_share has no effect"),
        ({"video_only": "all", "demos_per_task": 2}, "demos_per_task has no effect"),
        ({"exclude_episodes": {"smal": [0]}}, "no source named 'smal'; did you mean small"),
        ({"exclude_episodes": {"small": [1, 4]}}, "small has no episode 4"),
    ],
)
def test_impossible_settings_are_refused(lab, values, message):
    with pytest.raises(UserError, match=message):
        dataset(lab, **values)


def test_any_robots_serve_as_video_alone(lab):
    data = dataset(lab, video_only="all", validation_share=0.01)
    inputs, batch, held = data.spec(Architecture()).inputs, epoch(data), validation(data)
    assert (data.robots, inputs.action_dim, inputs.state_dim, inputs.latent_size) == ((), 0, 0, (4, 4))
    assert (batch.actions.shape, batch.conditions.state.shape) == ((68, 32, 0), (68, 0))
    assert not any(flags.any() for flags in (batch.has_actions, held.has_actions, batch.conditions.has_state))
    assert len(episodes(held)) == 3 and len(episodes(held) | episodes(batch)) == 20
    texts = batch.conditions.text[batch.conditions.text_index[:, 0], 0]
    assert torch.equal(texts, 10 * batch.latents[:, 0, 0, 0, 0])


def test_clips_alone_need_no_setting(tmp_path):
    add_robot(tmp_path, "clips", 1, (0, 0))
    data = dataset(str(tmp_path))
    assert data.epoch_size == data.validation_size() == 16 and not data.holds_out()
    assert "100.0%  video of clips" in data.describe()


def test_an_epoch_takes_one_copy_of_each_window_and_validation_only_clean_ones(tmp_path):
    add_robot(tmp_path, "arm", 1, episodes=[("pick", 17)] * 2, details={"reading": {"augment": True, "copies": 3}})
    data = dataset(str(tmp_path))
    epochs = [places(epoch(data, number)) for number in range(3)]
    assert [len({place[:3] for place in seen}) for seen in epochs] == [data.epoch_size] * 3 == [34] * 3
    assert len({place for seen in epochs for place in seen}) == 3 * 34
    assert sorted(places(validation(data))) == [(1, episode, frame, 0) for episode in (0, 1) for frame in (0, 8, 16)]
    held = places(validation(dataset(str(tmp_path), validation_share=0.5)))
    assert sorted(place[2:] for place in held) == [(0, 0), (8, 0), (16, 0)]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Demos with facts: the odd ones of `arm` fail, and `old` has no such column. They move in frames 5 to 10."""
    url = str(tmp_path_factory.mktemp("recorded"))
    for name, mark, reading in (("arm", 1, {}), ("old", 2, {"stride": 2, "augment": True, "copies": 2})):
        source = add_robot(url, name, mark, episodes=[("pick", 20)] * 4, details={"reading": reading})
        flags = [{"next.success": number % 2 == 0} if name == "arm" else {} for number in range(4)]
        with closing(StagingArea(url, "facts")) as stage:
            write_facts(stage, source, {number: EpisodeFacts(5, 11, flags[number]) for number in range(4)})
    return url


def test_excluded_episodes_are_in_neither_training_nor_statistics(recorded):
    data = dataset(
        recorded, success_column="next.success", exclude_episodes={"arm": [0], "old": "2,3"}, statistics="all"
    )
    assert episodes(epoch(data)) == episodes(validation(data)) == {(1, 2), (2, 0), (2, 1)}
    assert (data.scaling().action.min[0], data.scaling().action.max[0]) == (102, 201 + 19 / 8)
    assert "never true: 2 episodes of arm" in data.describe() and "has no next.success: old" in data.describe()
    with pytest.raises(UserError, match=r"no source has .* 'success'; did you mean next\.success"):
        dataset(recorded, success_column="success")


def test_excluding_an_episode_moves_no_other_unless_validation_would_be_empty(recorded):
    def held(*excluded):
        listed = {
            name: [episode for mark, episode in excluded if mark == own] for name, own in (("arm", 1), ("old", 2))
        }
        return episodes(validation(dataset(recorded, validation_share=0.25, exclude_episodes=listed)))

    first, second = held()
    assert held(first) == {second} and held(*episodes(epoch(dataset(recorded))) - {first, second}) < {first, second}
    assert len(held(first, second) - {first, second}) == 2


def test_idle_windows_are_trimmed(recorded):
    data = dataset(recorded, trim_idle=True)
    frames = {(1, frame) for frame in range(5, 11)} | {(2, frame) for frame in (4, 6, 8, 10)}
    assert Counter((mark, frame) for mark, _, frame, _ in places(epoch(data))) == dict.fromkeys(frames, 4)
    assert {place[2:] for place in places(validation(data)) if place[0] == 2} == {(0, 0)}, "the nearest clean window"
    assert "trimmed as idle: 56 windows of arm" in data.describe()


def test_validation_episodes_last_while_a_source_gains_and_loses_episodes(tmp_path):
    keys, sides = [], {}
    # Episodes are added, then the first are removed and the rest renumbered, with another instruction.
    for first, count, task in ((0, 12, "pick"), (0, 30, "pick"), (5, 45, "lift"), (5, 60, "lift")):
        details = {"replaces": list(keys)} if keys else {}
        keys.append(add_robot(tmp_path, "arm", 1, episodes=[(task, 1)] * count, details=details, first=first).key)
        data = dataset(str(tmp_path), validation_share=0.25)
        today = dict.fromkeys(episodes(epoch(data)), "training") | dict.fromkeys(episodes(validation(data)), "held")
        assert len(today) == count and all(sides.setdefault(episode, side) == side for episode, side in today.items())
    assert 9 <= Counter(sides.values())["held"] <= 24
