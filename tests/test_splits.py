"""Which windows a run sees, how often and in what order."""

import hashlib
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_shards import add_source

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError
from wamkit.configs.files import PRESETS
from wamkit.configs.load import load_settings
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.order import SampleOrder, permute

KITCHEN = [("open", 3)] * 10 + [("close", 4)] * 10 + [("lonely", 5)]  # 75 windows
TABLE = [("stack", 5)] * 5  # 25
CLIPS = [("", 100)] * 3  # 300


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    add_source(folder, "kitchen", KITCHEN, mark=0)
    add_source(folder, "table", TABLE, mark=1)
    add_source(folder, "clips", CLIPS, mark=2, actions=False, state=False)
    return str(folder)


def dataset(url, seed=0, version=None, **values):
    return TrainingData(DataSettings(shards=str(url), **values), seed, version)


def seen(data, epoch=0, pools=None):
    """(source, episode, frame, has_actions) of each sample of an epoch."""
    order, indexes = SampleOrder(pools or data.training, 0), [i for shards in data.sets for i in shards.indexes]
    samples = (order[epoch * order.epoch_size + n] for n in range(order.epoch_size))
    return [(s.source, *indexes[s.source].windows[["episode", "frame"]][s.row].item(), s.has_actions) for s in samples]


def episodes(samples):
    return {(source, episode) for source, episode, *_ in samples}


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 600), st.integers(0, 2**63))
def test_the_shuffle_is_a_permutation(size, seed):
    assert sorted(permute(n, size, (seed,)) for n in range(size)) == list(range(size))


def test_the_shuffle_is_full_and_even():
    size = 30_000_000
    places = np.array([permute(n, size, (0, 0)) for n in range(4000)]) / size
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.06
    assert np.histogram(places, 10, (0, 1))[0].tolist() == pytest.approx([400] * 10, abs=75)
    pairs = Counter((permute(0, 5, (seed,)), permute(1, 5, (seed,))) for seed in range(4000))
    assert list(pairs.values()) == pytest.approx([200] * 20, abs=55)


def test_the_shuffle_never_changes():
    """Or a run that is resumed by a later release would see some windows twice and others never."""
    assert [permute(n, 1000, (7, 1)) for n in range(5)] == [559, 414, 989, 112, 410]


def test_each_window_comes_once_an_epoch_in_a_new_order(url):
    data = dataset(url, version=2)
    first, second = seen(data), seen(data, 1)
    every = [
        (s, e, f, True)
        for s, source in enumerate([KITCHEN, TABLE])
        for e, (_, n) in enumerate(source)
        for f in range(n)
    ]
    assert sorted(first) == sorted(second) == every and data.epoch_size == 100
    assert every != first != second
    assert [SampleOrder(data.training, 1)[n] for n in range(9)] != [SampleOrder(data.training, 0)[n] for n in range(9)]


def test_video_is_capped_at_half_and_still_all_seen(url):
    data = dataset(url)
    epochs = [[sample for sample in seen(data, epoch) if not sample[3]] for epoch in range(3)]
    assert data.epoch_size == 200 and list(map(len, epochs)) == [100] * 3
    assert len({sample for samples in epochs for sample in samples}) == 300
    assert len(episodes(epochs[0])) == 3, "a thinned epoch is spread over all the video"
    assert "50.0%  video of clips: 3 episodes, 300 windows, each 0.333 times an epoch" in data.describe()


@pytest.mark.parametrize(
    ("values", "counts"),
    [
        ({"video_share": 0}, [75, 25, 0]),
        ({"video_share": 0.2}, [75, 25, 25]),
        ({"video_share": 0.9}, [75, 25, 900]),
        ({"weights": {"table": 3}}, [75, 75, 150]),
        ({"weights": {"kitchen": 0.2, "clips": 0.1}}, [15, 25, 30]),
        ({"held_out": "clips,open"}, [45, 25, 0]),
        ({"held_out": "clips", "video_only": "table"}, [75, 25, 0]),
    ],
)
def test_the_mix(url, values, counts):
    sources = Counter(source for source, *_ in seen(dataset(url, **values)))
    assert [sources[source] for source in range(3)] == counts


def test_video_only_tasks_and_sources_lose_their_actions(url):
    samples = seen(dataset(url, version=2, video_only="table,lonely"))
    assert episodes(s for s in samples if not s[3]) == {(0, 20), *((1, episode) for episode in range(5))}
    assert len(set(samples)) == 100


def test_few_shot_draws_are_seeded_and_nested(url, caplog):
    def demos(count, **values):
        return episodes(seen(dataset(url, version=2, demos_per_task=count, **values)))

    tasks = Counter([KITCHEN, TABLE][source][episode][0] for source, episode in demos(2))
    assert tasks == {"open": 2, "close": 2, "stack": 2, "lonely": 1}
    assert "'lonely' has 1" in caplog.text
    assert demos(2) < demos(4)
    assert demos(2) == demos(2, seed=5, split_seed=0) == demos(2, validation_share=0.2) != demos(2, seed=5)


def test_a_task_can_be_a_block_of_episodes(url):
    samples = seen(dataset(url, held_out=["table", 1], video_only=[3], task_block=6, demos_per_task=2))
    assert Counter(episode // 6 for _, episode in episodes(s for s in samples if s[3])) == {0: 2, 2: 2}
    assert {episode for source, episode in episodes(s for s in samples if not s[3]) if source == 0} <= {18, 19, 20}


@pytest.mark.parametrize("seed", range(4))
def test_validation_takes_whole_demos_from_every_task_that_can_spare_one(url, seed):
    data = dataset(url, seed, validation_share=0.2)
    held = seen(data, pools=data.validation)
    assert Counter([KITCHEN, TABLE][s][e][0] for s, e in episodes(held)) == {"open": 2, "close": 2, "stack": 1}
    assert len(set(held)) == data.validation_size() == 2 * 3 + 2 * 4 + 5
    assert not episodes(held) & episodes(seen(data))
    greedy = dataset(url, seed, validation_share=0.99)
    assert len(episodes(s for s in seen(greedy) if s[3])) == 4, "each task keeps one"


def test_statistics_come_from_what_training_uses(url):
    # An action is (source, episode, frame), and a state (episode, frame).
    values = {"video_only": "table", "held_out": "close,lonely"}
    scaling = dataset(url, **values).scaling()
    assert (scaling.action.min, scaling.action.max, scaling.state.max) == ((0, 0, 0), (0, 9, 2), (9, 4))
    assert scaling.action.std == pytest.approx((0, np.arange(10).std(), np.arange(3).std()))
    assert dataset(url, **values, statistics="all").scaling().action.max == (1, 20, 4)


def test_statistics_can_come_from_a_released_file(url, tmp_path):
    def load(action):
        sizes = {"action": action, "state": 2}
        names = {"min": -1, "max": 3, "mean": 1, "std": 2, "q01": 0}
        content = {part: {"default": {f"global_{k}": [v] * n for k, v in names.items()}} for part, n in sizes.items()}
        (tmp_path / "stats.json").write_text(json.dumps(content), encoding="utf-8-sig")
        return dataset(url, statistics=str(tmp_path / "stats.json"), normalization="meanstd").scaling()

    assert (load(3).mode, load(3).action.max, load(3).state.std) == ("meanstd", (3, 3, 3), (2, 2))
    with pytest.raises(UserError, match="is for 7 action and 2 state values, but the shards have 3 and 2"):
        load(7)
    (tmp_path / "stats.json").write_text("[]")
    with pytest.raises(UserError, match=r"needs action\.default\.global_min"):
        dataset(url, statistics=str(tmp_path / "stats.json")).scaling()


def test_the_fingerprint_follows_content_and_selection_but_not_place(url, tmp_path):
    shutil.copytree(url, tmp_path / "copy")
    assert dataset(tmp_path / "copy", workers=7).fingerprint == dataset(url).fingerprint
    add_source(tmp_path / "copy", "later", TABLE)
    assert dataset(tmp_path / "copy", version=3).fingerprint == dataset(url).fingerprint
    for mark in (0, 1):
        add_source(tmp_path / str(mark), "table", TABLE, mark)
    others = [dataset(url, **values) for values in ({}, {"video_share": 0.3}, {"held_out": "open"}, {"version": 2})]
    others += [dataset(url, seed, validation_share=0.2) for seed in (0, 1)]
    others += [dataset(tmp_path / name) for name in ("copy", "0", "1")]
    assert len({data.fingerprint for data in others}) == len(others)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"held_out": "kichen"}, "no robot, source or task named 'kichen'; did you mean kitchen"),
        ({"video_only": "Open"}, "did you mean open"),
        ({"weights": {"open": 2}}, "no robot or source named 'open'"),
        ({"held_out": "table", "video_only": "table"}, "cannot be in both"),
        ({"video_only": "kitchen,stack"}, "no windows with actions"),
        ({"video_share": 0.3, "held_out": "clips"}, "no video without actions"),
        ({"zero_pad_actions": [3]}, "actions have 3 values"),
        ({"weights": {"table": 2}, "held_out": "table"}, "names table, of which nothing is trained on"),
        ({"video_only": "table", "video_share": 0}, "leaves out all of data.video_only"),
        ({"cache_gb": 1}, "is for remote shards"),
        ({"statistics": "whole"}, "neither `training`, `all` nor a file"),
    ],
)
def test_impossible_settings_are_refused(url, values, message):
    with pytest.raises(UserError, match=message):
        dataset(url, **values).scaling()


def test_a_folder_without_shards_is_refused(tmp_path):
    with pytest.raises(UserError, match="there are no shards at"):
        dataset(tmp_path)


def uses(preset, url, *overrides):
    data = TrainingData(load_settings(preset, [f"data.shards={url}", "data.zero_pad_actions=[]", *overrides]).data, 0)
    samples = seen(data)
    return [episodes(s for s in samples if s[3] == has_actions) for has_actions in (True, False)]


def test_the_libero_presets_select_what_the_paper_does(tmp_path):
    suites = ["spatial", "object", "goal", "10"]
    for suite in suites:
        add_source(tmp_path, f"libero_{suite}_no_noops_lerobot", [(suite, 1)] * 12)
    for count, epochs in ((5, 100), (10, 50)):
        assert len(uses(f"libero-{count}shot", tmp_path)[0]) == 4 * count
        assert load_settings(f"libero-{count}shot").train.epochs == epochs
    for source, suite in enumerate(suites):
        own = {(source, episode) for episode in range(12)}
        rest = uses("libero", tmp_path)[0] - own
        assert uses(f"libero-heldout-{suite}", tmp_path) == [rest, set()]
        assert uses(f"libero-heldout-{suite}-video", tmp_path) == [rest, own]


def test_the_robotwin_presets_select_what_the_paper_does(tmp_path):
    add_source(tmp_path, "robotwin", [(f"instruction {n}", 1) for n in range(50)])
    held = {(0, block) for block in (1, 2, 8, 10, 26, 28, 30, 38, 39, 44)}
    rest = {(0, block) for block in range(50)} - held
    assert uses("robotwin-heldout", tmp_path, "data.task_block=1") == [rest, set()]
    assert uses("robotwin-heldout-video", tmp_path, "data.task_block=1") == [rest, held]
    assert len(uses("robotwin-10shot", tmp_path, "data.task_block=25")[0]) == 20
    assert load_settings("robotwin-heldout-video").train.steps == 10_000


def test_the_held_out_presets_have_the_papers_lengths():
    epochs = {name: load_settings(name).train.epochs for name in ("robotwin-heldout", "robotwin-heldout-video")}
    assert epochs == {"robotwin-heldout": 5, "robotwin-heldout-video": None}
    for suite in ("spatial", "object", "goal", "10"):
        assert [load_settings(f"libero-heldout-{suite}{video}").train.epochs for video in ("", "-video")] == [15, 10]


def test_the_few_shot_presets_draw_the_papers_demos(tmp_path):
    add_source(tmp_path / "robotwin", "robotwin", [(f"instruction {n}", 1) for n in range(60)])
    want = {(0, 30 * block + n) for block in (0, 1) for n in np.random.default_rng(block).choice(30, 10, replace=False)}
    assert uses("robotwin-10shot", tmp_path / "robotwin", "data.task_block=30", "data.validation_share=0.3")[0] == want

    add_source(tmp_path / "libero", "libero_goal_no_noops_lerobot", [("open it", 1), ("shut it", 1)] * 12)
    want = set()
    for first, task in enumerate(["open it", "shut it"]):
        digest = hashlib.sha1(f"0:2:data/libero_mujoco3.3.2/libero_goal_no_noops_lerobot:{task}".encode()).digest()
        places = np.random.default_rng(int.from_bytes(digest[:4], "little")).choice(12, 5, replace=False)
        want |= {(0, first + 2 * place) for place in places}
    assert uses("libero-5shot", tmp_path / "libero")[0] == want


def test_episodes_that_each_have_their_own_instruction_give_validation_episodes(tmp_path):
    add_source(tmp_path, "varied", [(f"instruction {n}", 2) for n in range(18)] + [("twice", 2)] * 2)
    data = dataset(tmp_path, validation_share=0.2)
    held = episodes(seen(data, pools=data.validation))
    assert len(held) == 4 and not held & episodes(seen(data))
    assert TrainingData(data.settings, 0, 1, data.fingerprint).validation_size() == 8
    # As the release that stored format version 1 split it: only the task with two episodes gave one.
    begun = TrainingData(data.settings, 0, 1, "b57811918b086d6d")
    assert (begun.fingerprint, begun.validation_size()) == ("b57811918b086d6d", 2)


@pytest.mark.parametrize(
    "preset", sorted(path.stem for name in ("libero", "robotwin") for path in PRESETS.glob(f"{name}*"))
)
def test_the_papers_presets_use_whole_dataset_statistics(preset):
    data = load_settings(preset).data
    assert (data.statistics, data.task_block) == ("all", 550 if "robotwin" in preset else None)


def test_aloha_has_robotwins_cameras_but_not_its_blocks():
    aloha, robotwin = load_settings("aloha"), load_settings("robotwin")
    assert aloha.prepare.tiles == robotwin.prepare.tiles
    assert (aloha.data.normalization, aloha.data.task_block) == ("meanstd", None)
