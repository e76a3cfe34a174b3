"""`wam train` and `wam run` as users start, stop, kill and mistype them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
from PIL import Image
from ranks import assert_agree, assert_same_bits, distance, job, launch, tensors_of
from servers import free_ports, wait_for
from support import DATA, WAM, outside_data, wam

from wamkit.checkpoints import store
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy
from wamkit.pipeline.training.callback import CallbackRunner, RunInfo
from wamkit.pipeline.training.metrics import read_metrics
from wamkit.pipeline.training.monitors import WandbLogger
from wamkit.pipeline.training.resume import plan_session
from wamkit.pipeline.training.step import StepReport, step_metrics

STEPS = 60


@contextmanager
def started(*words):
    process = subprocess.Popen([*WAM, *map(str, words)], stderr=subprocess.PIPE, text=True, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def wait_for_step(run_dir, step, process):
    def reached():
        assert process.poll() is None, process.stderr.read()
        return len(read_metrics(str(run_dir))) >= step

    wait_for(reached, 300)


def ranks_of(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def two(small_run):
    return [*small_run, "model.layers=1", f"train.steps={STEPS}", "checkpoint.every=4", "launch.processes=2"]


@pytest.fixture(scope="module")
def left_alone(tmp_path_factory, two):
    """Under torchrun."""
    run_dir = tmp_path_factory.mktemp("alone") / "run"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_ports(1)[0]}", *WAM[1:], "train", *two, f"run.dir={run_dir}"]
    subprocess.run(command, check=True, timeout=400, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return run_dir


def test_a_run_that_is_stopped_and_killed_ends_as_one_left_alone(tmp_path, two, left_alone):
    words = ["train", *two, f"run.dir={tmp_path}", "wandb.mode=offline"]
    with started(*words, "data.workers=1") as process:
        wait_for_step(tmp_path, 2, process)
        os.killpg(process.pid, signal.SIGTERM)  # loader workers get it too
        assert process.wait(120) == 75
        assert "Traceback" not in process.stderr.read()
    stopped_at = len(read_metrics(str(tmp_path)))
    assert store.committed_steps(str(tmp_path))[-1] == stopped_at

    with started(*words) as process:
        wait_for_step(tmp_path, stopped_at + 6, process)
        ranks = ranks_of(process)
        process.kill()
        wait_for(lambda: not any(rank.is_running() and rank.status() != "zombie" for rank in ranks), 20, "the ranks")
    assert len(read_metrics(str(tmp_path))) < STEPS

    assert "Resuming after step" in wam(*words).stderr
    assert_same_bits(tmp_path, left_alone)
    assert store.committed_steps(str(tmp_path)) == [52, 56, 60]
    tracked = {folder.name.rpartition("-")[2] for folder in tmp_path.glob("wandb/offline-run-*")}
    assert tracked == {store.read_run(str(tmp_path)).id}


@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "process 1 was killed"), (signal.SIGSTOP, "is hung")])
def test_a_dead_or_hung_rank_ends_the_job(tmp_path, two, capsys, number, message):
    words = ["train", *two, f"run.dir={tmp_path}", "train.steps=100000", "parallel.timeout_minutes=0.2"]
    with started(*words) as process:
        wait_for_step(tmp_path, 1, process)
        assert main(["train", *map(str, words[1:]), "--cluster", str(cluster_file(tmp_path))]) == 1
        assert "is in use by process" in capsys.readouterr().err
        ranks = ranks_of(process)
        ranks[1].send_signal(number)
        assert process.wait(60) == 1
        assert message in process.stderr.read()
        assert not any(rank.is_running() for rank in ranks)


def test_a_run_records_what_is_needed_to_watch_it(left_alone):
    lines = read_metrics(str(left_alone))
    for line in lines:
        assert line["loss"] == pytest.approx(3 * line["loss_video"] + line["loss_action"])
        share = line["tau1_share"]
        parts = share * (line["loss_video_tau1"] or 0) + (1 - share) * (line["loss_video_noised"] or 0)
        assert parts == pytest.approx(line["loss_video"])
        assert min(line[key] for key in ("samples_per_s", "mfu", "memory_gb", "data_wait_s", "lr")) > 0
    assert min(lines[-1][key] for key in ("validation_loss", "action_mse", "mean_action_mse")) > 0
    with Image.open(left_alone / "future" / f"step-{STEPS:08d}.png") as picture:
        assert picture.size == (9 * 64, 2 * 32)


def test_a_slow_loader_is_named():
    quick = StepReport(
        {"total": 1, "video": 1, "action": 1}, 4, 2, 1, grad_norm=1, data_wait=0.01, own_time=0.2, memory=1e9
    )
    line = step_metrics([quick, quick, quick._replace(data_wait=3, own_time=3.2), quick])
    assert (line["slowest_rank"], line["data_wait_s"]) == (2, 3)


def test_a_failure_of_wandb_stops_nothing(left_alone, tmp_path, caplog):
    settings = load_settings("tiny", ["wandb.mode=offline", "wandb.project=no/slashes"])
    run = store.read_run(str(left_alone))
    callbacks = CallbackRunner({"wandb": WandbLogger}, RunInfo(settings, run.spec, str(tmp_path), run.id, 0, 1))
    callbacks.call("on_start")
    callbacks.call("on_step", 1, {"step": 1})
    callbacks.call("on_end", 1, True)
    assert callbacks.failure is None
    assert "training goes on" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.paradigm=latent", "model.paradigm: simple → latent"),
        ("data.demos_per_task=1", "data.demos_per_task: None → 1"),
        ("run.seed=1", "run.seed: 0 → 1"),
        ("train.global_batch=4", "train.global_batch: 8 → 4"),
        ("train.steps=5", f"is at step {STEPS}"),
    ],
)
def test_a_resume_with_other_settings_is_refused(left_alone, two, change, message):
    with pytest.raises(UserError, match=message):
        plan_session(load_settings("tiny", [*two, f"run.dir={left_alone}", change]))


def test_a_resume_keeps_its_data_and_statistics(left_alone, two, small_shards, tmp_path):
    def resume(shards):
        return plan_session(
            load_settings(
                "tiny", [*two, f"run.dir={left_alone}", f"data.shards={shards}", "train.lr=1", "train.steps=99"]
            )
        )

    sizes = ["prepare.tile_height=32", "prepare.tile_width=32", "prepare.text_len=12"]
    grown, other = shutil.copytree(small_shards, tmp_path / "grown"), tmp_path / "other"
    for out in (grown, other):
        assert main(["prepare", str(DATA / "colours_v21"), f"--out={out}", "prepare.swap_red_blue=true", *sizes]) == 0
    session = resume(grown)
    assert (session.run.data_version, session.run.spec) == (1, store.read_run(str(left_alone)).spec)
    assert session.changes == [f"  train.steps: {STEPS} → 99", "  train.lr: 0.002 → 1.0"]
    with pytest.raises(UserError, match=r"(?s)is not the data.*colours_v30.*colours_v21"):
        resume(other)


def test_fine_tuning_starts_from_the_model_with_fresh_statistics(left_alone, two, tmp_path):
    assert main(["export", str(left_alone), f"--out={tmp_path / 'base'}"]) == 0
    changes = [f"model.init={tmp_path / 'base'}", "model.paradigm=explicit", "data.normalization=meanstd"]
    launch(1, [job(tmp_path / "tuned", *two, *changes, "train.steps=1", "train.lr=1e-9")])
    assert distance(tensors_of(tmp_path / "tuned"), tensors_of(left_alone)) < 1e-6
    assert store.read_run(str(tmp_path / "tuned")).spec.scaling.mode == "meanstd"


def test_real_robot_data_trains_exports_and_acts(tmp_path):
    sizes = ["prepare.tile_height=32", "prepare.tile_width=64", "train.steps=40", "train.global_batch=8"]
    words = ["run", outside_data("droid_v30"), *sizes, "model.width=128"]
    assert wam(*words, cwd=tmp_path).stdout.endswith("The model is in runs/tiny-droid_v30/model\n")
    run_dir = tmp_path / "runs" / "tiny-droid_v30"
    losses = [line["loss"] for line in read_metrics(str(run_dir))]
    assert {"seen_action_mse", "action_mse"} & read_metrics(str(run_dir))[-1].keys() == {"action_mse"}
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:10])

    policy = Policy.from_pretrained(run_dir / "model")
    images = dict.fromkeys(policy.cameras, np.zeros((180, 320, 3), np.uint8))
    actions = policy.act(images=images, state=np.zeros(7), instruction="pick it up", seed=0)
    assert (len(images), actions.shape, actions.dtype) == (3, (32, 7), np.float32)

    assert "has finished its 40 steps" in wam(*words, cwd=tmp_path).stderr
    refused = wam(*words, outside_data("droid_clips"), f"run.dir={run_dir}", status=1)
    assert "began on other data" in refused.stderr


def test_demos_and_action_free_clips_train_together(tmp_path, small_run):
    sources = [str(outside_data(name)) for name in ("droid_v30", "droid_clips")]
    assert main(["prepare", *sources, f"--out={tmp_path}/s", "prepare.tile_height=32", "prepare.tile_width=32"]) == 0
    output = launch(1, [job(tmp_path / "run", *small_run, f"data.shards={tmp_path}/s", "train.steps=10")])
    assert "video of droid_clips" in store.read_run(str(tmp_path / "run")).data_summary, output
    assert not any(line["skipped"] for line in read_metrics(str(tmp_path / "run")))


def test_sources_that_were_not_named_are_not_trained_on(tmp_path, small_shards, capsys):
    sizes = ["prepare.tile_height=32", "prepare.tile_width=32", "prepare.text_len=12"]
    assert main(["run", str(DATA / "colours_v21"), f"data.shards={small_shards}", f"run.dir={tmp_path}", *sizes]) == 1
    assert "also holds colours_v30" in capsys.readouterr().err


@pytest.mark.parametrize(("width", "warns"), [(191, True), (192, False)])
def test_a_width_below_a_video_token_is_pointed_out(tmp_path, small_run, capsys, width, warns):
    assert main(["train", *small_run, f"model.width={width}", "train.steps=1", f"run.dir={tmp_path}"]) == 0
    assert (f"model.width={width} is below the 192 values of a video token" in capsys.readouterr().err) == warns


def cluster_file(folder, **values):
    (folder / "cluster.yaml").write_text(json.dumps({"gpus": 0, "jobs_dir": str(folder / "jobs")} | values))
    return folder / "cluster.yaml"


def test_a_dry_run_prints_the_chain_and_writes_nothing(tmp_path, capsys):
    options = {"nodes": 2, "gpus": 4, "partition": "h100", "setup": ["module load cuda"], "sbatch": {"qos": "high"}}
    assert main(["run", f"--cluster={cluster_file(tmp_path, **options)}", "--dry-run", f"run.dir={tmp_path}/r"]) == 0
    scripts = capsys.readouterr().out.split("#!/bin/bash")[1:]
    assert [re.search(r"job-name=wam-(\w+)", script)[1] for script in scripts] == [
        "prepare",
        "commit",
        "train",
        "export",
    ]
    wanted = ["--nodes=2", "--gpus-per-node=4", "--signal=USR2@600", "--requeue", "--qos=high", "afterok:<commit>"]
    assert all(text in scripts[2] for text in [*wanted, "module load cuda", "launch.processes=4"])
    assert [path.name for path in tmp_path.iterdir()] == ["cluster.yaml"]


def test_offline_nodes_need_their_downloads_before_queueing(tmp_path, small_shards):
    words = ["train", f"--cluster={cluster_file(tmp_path, offline=True)}", f"data.shards={small_shards}"]
    environment = os.environ | {"HF_HOME": str(tmp_path / "hub")}
    refused = wam(
        *words, "--config=libero", f"run.dir={tmp_path}/r", "data.zero_pad_actions=0", status=1, env=environment
    )
    assert "wam fetch" in refused.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.shards=/no/such/shards"], "/no/such/shards"),
        (["train.step=3"], "did you mean train.steps?"),
        (["model.init=/no/such/model"], "/no/such/model does not exist"),
        (["launch.processes=3"], "cannot be shared evenly"),
    ],
)
def test_a_mistake_ends_in_a_short_message_and_leaves_nothing(tmp_path, small_run, words, message):
    refused = wam("train", *small_run, f"run.dir={tmp_path}/run", *words, status=1)
    assert message in refused.stderr
    assert len(refused.stderr.splitlines()) == 1
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_tiny_preset_agrees_on_one_and_two_processes(tmp_path):
    wam("prepare", "sample", f"--out={tmp_path}/shards")
    layouts = {"one": [], "two": ["launch.processes=2"], "small": ["launch.processes=2", "train.micro_batch=4"]}
    for name, words in layouts.items():
        quick = ["train.steps=10", "validation.windows=32"]
        wam("train", f"data.shards={tmp_path}/shards", f"run.dir={tmp_path / name}", *quick, *words)
        assert_agree(tmp_path / name, tmp_path / "one")
