"""Sources of different robots in one `wam prepare` and one `wam run`."""

import json
import shutil

import numpy as np
import pytest
from made_sources import SMALL, cut_short, edit_table, run, stored_files, table_of, video_of, write_lerobot, write_video
from made_sources import plain as image
from support import DATA

import wamkit
from wamkit import UserError
from wamkit.checkpoints import store
from wamkit.data_prep.shards.layout import read_version, robot_sets
from wamkit.launchers.cli import main
from wamkit.pipeline.data.dataset import TrainingData

COLOURS = DATA / "colours_v30"  # two cameras, and other sizes than `write_lerobot` has


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def arm(tmp_path):
    return write_lerobot(tmp_path / "arm", [5, 6, 7])


def robots_in(out):
    manifests = map(read_version, robot_sets(str(out)))
    return {manifest.robot: [entry.source.name for entry in manifest.sources] for manifest in manifests}


def test_each_robot_is_prepared_as_it_would_be_alone(tmp_path, arm, out, capsys):
    slow = write_lerobot(tmp_path / "slow", [4], fps=10)
    more = write_lerobot(tmp_path / "more", {7: 4})
    write_video(tmp_path / "clips/a.mp4", [image((9 * n, 0, 0)) for n in range(6)])
    sources = [tmp_path / "clips", arm, COLOURS, slow, more]
    run(sources, out, "prepare.instruction=wave")  # Only the clips have a use for it.
    assert robots_in(out) == {"arm": ["clips", "arm", "more"], "colours_v30": ["colours_v30"], "slow": ["slow"]}
    assert "Robot slow, with 2 action and 1 state values" in capsys.readouterr().out
    run(COLOURS, tmp_path / "alone")
    together, alone = (stored_files(folder / "shards") for folder in (out / "robots/colours_v30", tmp_path / "alone"))
    assert together == alone

    before = stored_files(out)
    run(sources[::-1], out, "prepare.instruction=wave")
    assert stored_files(out) == before
    capsys.readouterr()
    assert main(["inspect", str(out), "--json", "--verify"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["windows"] == sum(robot["windows"] for robot in found["robots"].values()) > 0
    with pytest.raises(UserError, match="arm, colours_v30, slow"):
        wamkit.Dataset(out)
    assert len(wamkit.Dataset(out, robot="slow")) == 4


def test_shares_of_an_array_make_the_same_robots(tmp_path, arm, out):
    for share in ((1, 2), (0, 2), None):
        run([arm, COLOURS], out, share=share)
    run([arm, COLOURS], tmp_path / "whole")
    assert stored_files(out) == stored_files(tmp_path / "whole")


def test_robots_of_one_make_are_told_apart_by_name_alone(tmp_path, arm, out):
    twin = write_lerobot(tmp_path / "twin", {5: 4})
    third = write_lerobot(tmp_path / "third", {6: 4})
    run([arm, twin], out, "prepare.sources={arm: {robot: left}, twin: {robot: right}}")
    with pytest.raises(UserError, match="could be of the robots left, right"):
        run(third, out)
    with pytest.raises(UserError, match="holds arm as the robot left"):
        run(arm, out, "prepare.robot=right")
    run(third, out, "prepare.robot=right")
    assert robots_in(out) == {"left": ["arm"], "right": ["twin", "third"]}


def test_a_robot_that_could_not_train_with_the_others_is_refused(arm, out):
    run(arm, out)
    with pytest.raises(UserError, match=r"prepare\.horizon=32, which its robots must share"):
        run(COLOURS, out, "prepare.horizon=16")
    with pytest.raises(UserError, match=r"prepare\.clip_camera would do nothing"):
        run([arm, COLOURS], out, "prepare.clip_camera=front")
    assert not (out / "robots").exists()


def test_a_further_robot_keeps_a_release_that_would_miss_it_out(tmp_path, out):
    shutil.copytree(DATA / "shards_v1", out)
    before = read_version(str(out))
    inputs = before.inputs
    same = [f"prepare.text_len={inputs.text_len}", f"prepare.prompt={inputs.prompt}"]
    run(write_lerobot(tmp_path / "slow", [4], fps=3), out, *same)
    assert json.loads((out / "manifest.json").read_text())["format_version"] == 2
    assert read_version(str(out)) == read_version(str(out), before.version) == before


@pytest.fixture
def quick(small_run):
    return [*(word for word in small_run if not word.startswith("data.shards")), *SMALL, "train.steps=2"]


def test_a_run_takes_sources_and_ready_shards_together(tmp_path, arm, quick, small_shards, capsys):
    words = ["run", str(arm), str(small_shards), *quick, "prepare.text_len=12", f"run.dir={tmp_path / 'run'}"]
    assert main(words) == main(words) == 0
    printed = capsys.readouterr().out
    assert "--robot" in printed and "error of arm on" in printed and "error of colours_v30 on" in printed
    assert [robot.name for robot in store.read_run(str(tmp_path / "run")).spec.robots] == ["arm", "colours_v30"]
    policy = wamkit.Policy.from_pretrained(tmp_path / "run/model", robot="arm")
    assert policy.act({policy.cameras[0]: image((9, 9, 9))}, [-1], "task 0").shape == (32, 2)


def test_the_refusal_of_new_episodes_gives_the_command_that_goes_on(tmp_path, arm, quick, capsys):
    words = ["run", str(arm), *quick, f"run.dir={tmp_path / 'monday'}"]
    assert main(words) == 0
    shutil.rmtree(arm)
    write_lerobot(arm, [5, 6, 7, 8])
    capsys.readouterr()
    assert main(words) == 1
    remedy = capsys.readouterr().err.partition("add: ")[2].splitlines()[0].split()
    assert main([*words, *remedy]) == 0
    runs = [store.read_run(str(tmp_path / name)) for name in ("monday", "monday-2")]
    assert [each.data_version for each in runs] == [1, 2]
    assert runs[1].settings["model"]["init"] == str(tmp_path / "monday")


def test_one_file_of_settings_serves_preparing_planning_and_replaying(tmp_path, arm, quick, capsys):
    words = [*quick, "prepare.sources={arm: {stride: 2}, colours_v30: {cameras: wrist}}"]
    assert main(["run", str(arm), str(COLOURS), *words, f"run.dir={tmp_path / 'run'}"]) == 0
    assert main(["plan", *words, f"data.shards={tmp_path / 'run/shards'}"]) == 0
    assert main(["replay", str(tmp_path / "run"), str(arm), "--robot=arm", f"--out={tmp_path}/a.png", words[-1]]) == 0
    assert main(["plan", "prepare.sources={arm: {stride: 3}}", f"data.shards={tmp_path / 'run/shards'}"]) == 1
    assert "another prepare.sources" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [0, 1])
def test_validating_on_what_the_starting_run_trained_on_is_named(seed, small_run, tmp_path, capsys):
    words = ["train", *small_run, "train.steps=1"]
    assert main([*words, f"run.dir={tmp_path / 'a'}"]) == 0
    assert main([*words, f"run.dir={tmp_path / 'b'}", f"model.init={tmp_path / 'a'}", f"run.seed={seed}"]) == 0
    assert ("will look too good" in capsys.readouterr().err) == bool(seed)


def test_a_robot_that_fails_leaves_no_set_that_seems_whole(tmp_path, arm, out):
    slow = write_lerobot(tmp_path / "slow", [40], fps=10)
    cut_short(video_of(slow, 0))
    with pytest.raises(UserError, match="slow"):
        run([arm, slow], out)
    with pytest.raises(UserError, match="not finished"):
        read_version(str(out))


def test_a_study_of_several_robots_is_refused_before_any_work(arm, out, capsys):
    assert main(["study", "metaworld", str(arm), str(COLOURS), f"--out={out}", "--only=prepare"]) == 1
    assert "scores one robot" in capsys.readouterr().err and not out.exists()


def with_actions(root, *episodes):
    shutil.rmtree(root, ignore_errors=True)
    write_lerobot(root, [len(actions) for actions in episodes])
    for number, actions in enumerate(episodes):
        edit_table(table_of(root, number), action=actions.tolist())
    return root


def training_data(*words):
    return TrainingData(wamkit.load_settings("tiny", ["data.validation_share=0", *words]).data, seed=0)


def test_sets_in_other_units_do_not_pass_for_one_robot(tmp_path):
    radians = np.random.default_rng(0).uniform(-1, 1, (9, 2))
    for name, actions in (("radians", radians), ("degrees", np.degrees(radians))):
        run(with_actions(tmp_path / name, actions), tmp_path / f"{name}-shards")
    with pytest.raises(UserError, match="do not mean the same"):
        training_data(f"data.shards=[{tmp_path}/radians-shards, {tmp_path}/degrees-shards]")


def test_an_excluded_episode_that_was_renumbered_is_named(tmp_path, out, caplog):
    episodes = np.random.default_rng(0).uniform(-1, 1, (4, 5, 2))
    for kept in (episodes, episodes[1:]):
        run(with_actions(tmp_path / "arm", *kept), out)
    training_data(f"data.shards={out}", "data.exclude_episodes={arm: [2]}")
    assert "what was episode 2 is now 1" in caplog.text


def test_a_stream_gives_every_augmented_copy(arm, out):
    run(arm, out, "prepare.augment=true", "prepare.copies=3")
    dataset = wamkit.Dataset(out)
    for streamed, number in zip(dataset.stream(), range(len(dataset)), strict=True):
        assert streamed["latents"].equal(dataset[number]["latents"]) and streamed["copy"] == number % 3
