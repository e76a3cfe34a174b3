"""A shard set holds an episode once, and two jobs on one output never spoil it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from made_sources import (
    SMALL,
    assert_is_made_lerobot,
    edit_json,
    edit_table,
    plain,
    run,
    table_of,
    video_of,
    windows,
    write_lerobot,
    write_video,
)

from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.data_prep import prepare as steps
from wamkit.data_prep import shards
from wamkit.data_prep.robots import plan_robots
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.data_prep.shards.verify import find_damage
from wamkit.data_prep.worker import run_jobs


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(("version", "stride"), [("v2.1", 1), ("v3.0", 2)])
def test_a_dataset_that_grew_is_not_stored_again_under_another_name(tmp_path, out, version, stride):
    demos = write_lerobot(tmp_path / "demos", [5, 6])
    run(demos, out)
    shutil.rmtree(demos)
    write_lerobot(demos, [5, 6, 7], version)
    settings = ["prepare.name=later", f"prepare.stride={stride}"]
    with pytest.raises(UserError, match=r"2 of the 3 episodes of later .* twice \(episode 0: it is the same as demos"):
        run(demos, out, *settings)
    assert shards.latest(str(out)).version == 1
    assert {window["episode"] for window in windows(run(demos, out, *settings, "prepare.skip_broken=true"), 1)} == {2}


def test_a_copy_is_refused_before_encoding(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", [3])
    with pytest.raises(UserError, match="backup has the same files as demos"):
        run([demos, shutil.copytree(demos, tmp_path / "backup")], out)
    assert not out.exists()


def test_a_renamed_clip_is_recognised(tmp_path, out):
    write_video(tmp_path / "monday/a.mp4", [plain(50), plain(90)])
    write_video(tmp_path / "week/a.mp4", [plain(150), plain(190)])
    shutil.copy(tmp_path / "monday/a.mp4", tmp_path / "week/b.mp4")
    with pytest.raises(UserError, match=r"1 of the 2 episodes .*b\.mp4: it is the same as monday, a\.mp4"):
        run([tmp_path / "monday", tmp_path / "week"], out)


def test_the_same_motion_in_another_scene_is_no_repeat_and_one_within_a_source_is_named(tmp_path, out):
    first, second = (write_lerobot(tmp_path / name, [4, 4]) for name in ("first", "second"))
    for number in (0, 1):
        write_video(video_of(second, number), [plain(200)] * 4)
    edit_table(table_of(second, 1), action=[[0.0, frame] for frame in range(4)])
    stored = run([first, second], out).manifest.sources[1]
    assert (stored.episodes, stored.notes) == (2, ("episode 1: it is the same as second, episode 0",))


def plan_of(source, out):
    return plan_robots([str(source)], str(out), load_settings("tiny", SMALL).prepare)[0]


def encode(plan):
    run_jobs(plan, steps.begin(plan), torch.device("cpu"))
    return plan


@pytest.mark.parametrize("length", [4, 5], ids=["same layout", "other layout"])
@pytest.mark.parametrize("first_commits", [False, True])
def test_of_two_jobs_with_one_source_name_the_later_is_refused(tmp_path, out, length, first_commits):
    mine, theirs = write_lerobot(tmp_path / "a/demos", [4]), write_lerobot(tmp_path / "b/demos", [length])
    write_video(video_of(theirs, 0), [plain(0)] * length)
    first, second = plan_of(mine, out), plan_of(theirs, out)
    encode(first)
    if first_commits:
        steps.finish(first)
    with pytest.raises(UserError, match="only if the two share no episode"):
        steps.finish(encode(second))
    steps.finish(first)
    assert_is_made_lerobot(shards.ShardSet(str(out)), [4])


def test_a_slow_job_does_not_hide_the_source_of_a_quick_one(tmp_path, out, monkeypatch):
    slow, quick = (encode(plan_of(write_lerobot(tmp_path / name, [len(name)]), out)) for name in ("slow", "quick"))
    publish, waiting = StagingArea.publish, [quick]

    def overtaken(stage, name, path, *more):
        if path == "manifest.json" and waiting:
            steps.finish(waiting.pop())
        publish(stage, name, path, *more)

    monkeypatch.setattr(StagingArea, "publish", overtaken)
    steps.finish(slow)
    assert [stored.source.name for stored in shards.latest(str(out)).sources] == ["slow", "quick"]


def test_jobs_that_chose_different_orders_do_not_both_commit(tmp_path, out):
    plans = []
    for length, names in ((3, ["a", "b"]), (4, ["b", "a"])):
        demos = write_lerobot(tmp_path / names[0], [length])
        edit_json(demos / "meta/info.json", lambda info, names=names: info["features"]["action"].update(names=names))
        plans.append(encode(plan_of(demos, out)))
    steps.finish(plans[0])
    with pytest.raises(UserError, match="action_names"):
        steps.finish(plans[1])
    assert windows(run(tmp_path / "b", out), 1)[2]["actions"][0].tolist() == [2, 0]


def test_jobs_at_the_same_moment_succeed_or_are_refused(tmp_path):
    sources = [write_lerobot(tmp_path / f"{length}/demos", [length]) for length in (4, 5)]
    for trial in range(10):
        plans = [plan_of(source, tmp_path / f"out{trial}") for source in sources]
        with ThreadPoolExecutor(2) as pool:
            errors = [job.exception() for job in [pool.submit(lambda p: steps.finish(encode(p)), p) for p in plans]]
        assert errors.count(None) == 1 and any(isinstance(error, UserError) for error in errors), errors
        stored = shards.ShardSet(plans[0].out)
        assert find_damage(stored) == []
        assert_is_made_lerobot(stored, [4 + errors.index(None)])
