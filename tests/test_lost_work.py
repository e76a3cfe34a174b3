"""What a run's folder survives: missing and damaged checkpoints, links, copies, stale locks and a full disk."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from made_models import make_run
from ranks import assert_same_bits, job, launch
from servers import wait_for
from support import DATA

from wamkit.checkpoints import cleanup, lock, store
from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.lock import RunLock
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.system import storage
from wamkit.launchers.cli import main
from wamkit.pipeline.training.resume import plan_session


def flip(file):
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")


DAMAGE = {
    "flipped moment": lambda folder: flip(folder / "exp_avg_sq-00001.safetensors"),
    "cut weights": lambda folder: os.truncate(folder / "weights-00000.safetensors", 20),
    "missing file": lambda folder: (folder / "exp_avg-00000.safetensors").unlink(),
    "empty manifest": lambda folder: (folder / "manifest.json").write_text(""),
    "missing manifest": lambda folder: (folder / "manifest.json").unlink(),
}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def words(small_run):
    return [*small_run, "model.layers=1", "train.steps=4", "checkpoint.every=1", "validation.windows=1"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, words):
    """Copies of one run, each spoiled in its own way after step 3 or at its end, and then trained on."""
    folder = tmp_path_factory.mktemp("lost")
    launch(2, [job(folder / "stopped", *words, stop_after=3), job(folder / "whole", *words)])
    for name, spoil in DAMAGE.items():
        spoil(shutil.copytree(folder / "stopped", folder / name) / "checkpoints/step-00000003")
    flip(shutil.copytree(folder / "whole", folder / "finished") / "checkpoints/step-00000004/weights-00000.safetensors")
    for file in shutil.copytree(folder / "stopped", folder / "all").glob("checkpoints/*/weights-00000.safetensors"):
        flip(file)
    (folder / "linked/checkpoints").mkdir(parents=True)
    (folder / "linked/checkpoints/step-00000003").symlink_to(folder / "stopped/checkpoints/step-00000003")
    jobs = [job(folder / name, *words) for name in [*DAMAGE, "finished", "all"]]
    (folder / "log").write_text(launch(2, [*jobs, job(folder / "linked", *words, "checkpoint.keep=1")]))
    return folder


@pytest.mark.parametrize("name", [*DAMAGE, "finished"])
def test_a_damaged_checkpoint_is_set_aside_and_the_run_goes_on_from_the_one_before(runs, name):
    assert_same_bits(runs / name, runs / "whole")
    (aside,) = (runs / name).glob("checkpoints/damaged-*")
    assert (aside / "weights-00001.safetensors").exists()
    assert f"{name}/checkpoints/{aside.name.removeprefix('damaged-1-')} is kept as" in (runs / "log").read_text()


def test_when_all_are_damaged_none_is_removed_and_the_run_does_not_start_again(runs):
    assert "has no older checkpoint" in (runs / "all.error.txt").read_text()
    assert len(list(runs.glob("all/checkpoints/*/manifest.json"))) == 3


def test_a_checkpoint_in_a_bucket_is_set_aside_whole(s3):
    for _ in range(2):
        make_run(s3, step=3)
        cleanup.set_aside_after(s3, 2)
    assert store.committed_steps(s3) == []
    for number in (1, 2):
        assert dict(store.read_checkpoint(f"{s3}/checkpoints/damaged-{number}-step-00000003").tensors())


def test_pruning_a_link_leaves_the_other_runs_checkpoint(runs):
    assert os.listdir(runs / "linked/checkpoints") == ["step-00000004"]  # noqa: PTH208
    assert store.committed_steps(str(runs / "stopped")) == [1, 2, 3]


def test_a_checkpoints_folder_may_link_to_a_scratch_disk_and_not_to_another_runs(runs, words, tmp_path):
    def plan(name):
        return plan_session(load_settings("tiny", [*words, f"run.dir={tmp_path / name}"]))

    for name in ("a", "b"):
        (tmp_path / name).mkdir()
    shutil.copytree(runs / "stopped/checkpoints", tmp_path / "scratch/checkpoints")
    (tmp_path / "a/checkpoints").symlink_to(tmp_path / "scratch/checkpoints")
    assert plan("a").progress.step == 3
    (tmp_path / "b/checkpoints").symlink_to(runs / "stopped/checkpoints")
    with pytest.raises(UserError, match="leads to the checkpoints of"):
        plan("b")


def test_a_copy_of_a_run_of_format_1_gets_a_new_id_even_under_the_same_name(tmp_path, monkeypatch):
    run = store.read_run(str(DATA / "run_v1"))
    run.settings["run"]["dir"] = "run"
    monkeypatch.chdir(tmp_path)
    assert run.found_in("run").id == run.id != run.found_in("copies/run").id


def test_the_refusal_of_other_settings_gives_the_words_that_undo_them(runs, words):
    changed = [
        *words,
        f"run.dir={runs / 'stopped'}",
        "model.round_times=true",
        "data.zero_pad_actions=[1]",
        "train.epochs=3",
    ]
    changed.remove("train.steps=4")
    with pytest.raises(UserError) as refusal:
        plan_session(load_settings("tiny", changed))
    undo = shlex.split(str(refusal.value).partition("by adding: ")[2])
    assert plan_session(load_settings("tiny", [*changed, *undo])).changes == []


@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/*/manifest.json"])
def test_a_run_that_had_a_checkpoint_never_starts_again(runs, words, tmp_path, lost, capsys):
    run = shutil.copytree(runs / "whole", tmp_path / "run")
    assert main(["export", str(run), f"--out={run / 'model'}"]) == 0
    for path in list(run.glob(lost)):
        storage.remove(str(path))
    before = contents(run)
    with pytest.raises(UserError, match="had a checkpoint of step 4"):
        plan_session(load_settings("tiny", [*words, f"run.dir={run}"]))
    assert main(["run", *words, f"run.dir={run}"]) == 1
    error = capsys.readouterr().err
    assert "had a checkpoint" in error and "remove" not in error
    assert contents(run) == before


def test_nor_does_a_run_of_format_1(tmp_path):
    run = shutil.copytree(DATA / "run_v1", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="had a checkpoint of step 2"):
        plan_session(load_settings("tiny", [f"run.dir={run}", f"data.shards={DATA / 'shards_v1'}"]))


def test_a_finished_run_refuses_a_setting_that_could_have_no_effect(runs, words):
    def plan(*more):
        return plan_session(load_settings("tiny", [*words, f"run.dir={runs / 'whole'}", *more]))

    with pytest.raises(UserError, match=r"(?s)has finished its 4 steps.*train.lr: 0.002 → 0.001"):
        plan("train.lr=1e-3")
    assert plan("train.lr=1e-3", "train.steps=5").run.steps == 5
    assert plan("train.micro_batch=2", "parallel.zero=2").run.steps == 4


def test_export_takes_no_older_step_unasked_and_names_the_others(runs, tmp_path, capsys):
    run, out = shutil.copytree(runs / "whole", tmp_path / "run"), f"--out={tmp_path / 'model'}"
    flip(run / "checkpoints/step-00000004/weights-00000.safetensors")
    assert main(["export", str(run), out]) == 1
    assert "another --step (2, 3, 4)" in capsys.readouterr().err
    (run / "checkpoints/step-00000004/manifest.json").unlink()
    assert main(["export", str(run), out]) == 1
    assert "lost its checkpoint of step 4" in capsys.readouterr().err
    assert main(["export", str(run), out, "--step=3"]) == 0


def test_a_copy_of_a_run_replaces_its_own_model_and_never_the_originals(runs, tmp_path):
    for out in (tmp_path / "model", tmp_path / "copy/model"):
        assert main(["export", str(runs / "whole"), f"--out={out}"]) == 0
    copy, before = shutil.copytree(runs / "whole", tmp_path / "copy", dirs_exist_ok=True), contents(tmp_path / "model")
    assert main(["export", str(copy), "--step=3", f"--out={tmp_path / 'model'}"]) == 1
    assert contents(tmp_path / "model") == before
    assert main(["export", str(copy), "--step=3", f"--out={copy / 'model'}"]) == 0
    assert main(["export", str(runs / "whole"), "--step=3", f"--out={tmp_path / 'model'}"]) == 0


@pytest.mark.parametrize("out", ["model/", "model/../model", "link", "twin"])
def test_a_model_is_never_replaced_by_its_own_conversion(tmp_path, out):
    for name in ("model", "twin"):
        shutil.copytree(DATA / "model_v1", tmp_path / name)
    (tmp_path / "link").symlink_to(tmp_path / "model")
    assert main(["export", str(tmp_path / "model"), f"--out={tmp_path}/{out}", "--precision=bf16"]) == 1
    assert read_model(tmp_path / out).config.precision == "fp32"


@pytest.fixture
def quick_lock(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)


@pytest.mark.parametrize("content", ["", "[]", '{"id": "a"}', "\0\0"])
def test_a_lock_that_cannot_be_read_holds_no_one_up(tmp_path, content, quick_lock):
    (tmp_path / "lock.json").write_text(content)
    with RunLock(str(tmp_path)):
        assert json.loads((tmp_path / "lock.json").read_text())["pid"] == os.getpid()


def test_a_copy_of_a_live_run_is_not_in_use(tmp_path, quick_lock):
    with RunLock(str(tmp_path / "a")):
        (tmp_path / "b").mkdir()
        shutil.copy(tmp_path / "a/lock.json", tmp_path / "b")
        (tmp_path / "link").symlink_to(tmp_path / "a")
        with RunLock(str(tmp_path / "b")), pytest.raises(UserError, match="is in use"):
            RunLock(str(tmp_path / "link")).refuse_if_held()


def test_a_live_job_in_another_container_of_the_same_name_keeps_the_lock(tmp_path):
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.skip("this user cannot make a PID namespace")
    program = "import sys; from wamkit.checkpoints import lock; lock.HEARTBEAT_SECONDS = 0.1\n"
    program += "with lock.RunLock(sys.argv[1]): sys.stdin.read()"
    with subprocess.Popen([*container, sys.executable, "-c", program, tmp_path], stdin=subprocess.PIPE):
        wait_for((tmp_path / "lock.json").exists)
        with pytest.raises(UserError, match="in use by process 1"):
            RunLock(str(tmp_path)).refuse_if_held()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk]).returncode:
        pytest.skip("this user cannot mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    with pytest.raises(OSError) as raised, file.open("wb", 0) as opened:
        while True:
            opened.write(bytes(1 << 16))
    assert raised.value.errno == errno.ENOSPC


def test_a_full_disk_is_named_and_the_next_start_frees_what_a_failed_save_left(runs, words, small_disk, capsys):
    run = shutil.copytree(runs / "stopped", small_disk / "run")
    (small_disk / "model").mkdir()
    fill(run / "checkpoints/step-00000004/weights-00000.safetensors")
    assert main(["export", str(run), f"--out={small_disk / 'model'}"]) == 1
    assert f"cannot write {small_disk}/model/model-" in capsys.readouterr().err
    launch(2, [job(run, *words)])
    assert_same_bits(run, runs / "whole")
    fill(small_disk / "model/model-0123abcd-00001-of-00002.safetensors")
    assert main(["export", str(run), f"--out={small_disk / 'model'}"]) == 0
