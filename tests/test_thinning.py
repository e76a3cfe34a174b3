import numpy as np
import pytest
from made_sources import assert_shows, colour, edit_table, run, table_of, windows, write_lerobot
from support import outside_data

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import PrepareSettings
from wamkit.data_prep.sources import find_sources
from wamkit.data_prep.sources.targets import check_thinning
from wamkit.pipeline.inference.replay import RecordedEpisode, ReplayPolicy, replay


@pytest.fixture(scope="module")
def demos(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("thin") / "demos", [40, 8, 1], version="v3.0")


def check(source, **settings):
    reader = find_sources([str(source)], PrepareSettings(thin=3, **settings))[0].open()
    check_thinning(reader, reader.checked_episodes(reader.choose_cameras(), reader.fps))


def test_a_kept_frame_has_its_own_image_and_state_and_the_last_target_before_the_next(demos, tmp_path):
    shards = run(demos, tmp_path, "prepare.thin=3", "prepare.fps=30", "prepare.part_windows=5")
    assert shards.manifest.inputs.fps == 10
    assert shards.manifest.sources[0].frames == 14 + 3 + 1
    for window in windows(shards):
        length = [40, 8, 1][window["episode"]]
        kept = range(0, length, 3)
        assert_shows(window, [colour(window["episode"], frame) for frame in kept])
        assert window["state"].tolist() == [-3 * window["frame"]]
        targets = [min(frame + 2, length - 1) for frame in kept[window["frame"] :]]
        assert window["actions"][~window["action_is_pad"], 1].tolist() == targets


def test_thinned_demos_join_slower_ones_and_plain_videos_are_not_thinned(demos, tmp_path):
    slow = write_lerobot(tmp_path / "slow", {7: 12}, fps=10)
    shards = run([demos, slow], tmp_path / "out", "prepare.sources={demos: {thin: 3}}", "prepare.trust_values=true")
    assert [stored.frames for stored in shards.manifest.sources] == [18, 12]
    with pytest.raises(UserError, match="thin would do nothing"):
        run(outside_data("droid_clips"), tmp_path / "clips", "prepare.thin=3", "prepare.instruction=go")


def test_changes_are_refused_and_targets_are_not(tmp_path):
    root = write_lerobot(tmp_path / "demos", [120])
    steps = np.random.default_rng(0).normal(size=(120, 2))
    places = np.cumsum(steps, 0)
    states = {"observation.state": (places - steps).tolist()}
    gripper = np.arange(120) // 30 % 2
    edit_table(table_of(root, 0), action=np.c_[places, gripper].tolist(), **states)
    check(root)
    with pytest.raises(UserError, match="one is named delta_y"):
        check(root, action_names="x,delta_y,grip")
    edit_table(table_of(root, 0), action=np.c_[places[:, 0], steps[:, 1], gripper].tolist())
    with pytest.raises(UserError, match="action 1 follows the change of the state"):
        check(root)
    check(root, trust_values=True)


def test_the_samples_changes_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UserError, match=r"look like changes.*trust_values"):
        run("sample", tmp_path / "out", "prepare.thin=4")
    assert not (tmp_path / "out").exists()


def test_a_real_robots_joint_targets_are_accepted():
    check(outside_data("gr00t_gr1_v20"), cameras="ego_view")


@pytest.mark.parametrize("settings", [PrepareSettings(), PrepareSettings(thin=3)])
def test_replay_follows_a_thinned_model_with_a_short_chunk(demos, settings):
    def act(images, state, instruction, seed):
        frame = -int(state[0])
        np.testing.assert_allclose(images["front"].mean((0, 1)), colour(0, frame), atol=8)
        return np.array([[0, min(frame + 3 * step + 2, 39)] for step in range(4)])

    actor = ReplayPolicy(act, ["front"], 10, 2, 1, 4)
    result = replay(actor, RecordedEpisode(actor, str(demos), settings, 0), None)
    assert result.replan == 4 and len(result.recorded) == 14
    np.testing.assert_array_equal(result.predicted, result.recorded)
