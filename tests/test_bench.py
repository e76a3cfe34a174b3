"""The counted targets, and each benchmark at a tiny size. No test here depends on how long anything takes."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import psutil
import pytest
import torch
from made_models import SIZES
from support import ROOT, wam
from torch.utils.flop_counter import FlopCounterMode

from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage
from wamkit.launchers.cli import main
from wamkit.pipeline.bench import encoders
from wamkit.pipeline.bench.counting import WorkCounter, saved_bytes
from wamkit.pipeline.bench.counts import count_training
from wamkit.pipeline.bench.plain_copy import PlainCopy
from wamkit.pipeline.bench.shapes import random_training_model
from wamkit.pipeline.bench.step import synthetic_loss
from wamkit.pipeline.bench.synthetic_video import write_video
from wamkit.pipeline.runtime.counts import training_flops
from wamkit.pipeline.runtime.plan import assumed_inputs

SMALL = [f"model.{key}={value}" for key, value in SIZES.items()]
SMALL += ["model.action_steps=2", "prepare.tile_height=32", "prepare.tile_width=32", "launch.device=cpu"]
TINY = ["--config=tiny", *SMALL]


@pytest.fixture
def bench(capsys):
    def run(*words, status=0):
        with patch.dict(os.environ):  # joining ranks sets some
            assert main(["bench", *map(str, words)]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def narrow_vae(monkeypatch):
    monkeypatch.setattr(encoders, "VAE_WIDTH", 8)


def sizes(config, *words):
    settings = load_settings(config, words)
    return settings, ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))


def is_spread(ms):
    return 0 < ms["min"] <= ms["median"] <= ms["p99"] <= ms["max"]


def test_the_counted_targets_hold(bench):
    figures = bench("counts", "--json")
    plain, formula = figures["uncompiled"], training_flops(sizes("libero")[1]) / 1e12
    assert figures["batch"] == 16
    # Equal to the uncompiled count: no product runs twice to save memory.
    assert formula < figures["train_tflop_per_sample"] == plain["train_tflop_per_sample"] <= min(8.05, 1.01 * formula)
    assert 0.5 < figures["saved_activation_gb_per_sample"] <= 1.5
    assert 1 < figures["moved_gb_per_sample"] <= 8
    assert 0.1 < figures["vae_frame_tflop"] <= 0.17
    assert 1 < figures["vae_window_tflop"] <= 3.27


def test_the_counters_on_work_that_can_be_counted_by_hand():
    x, weight = torch.ones(4, 8, requires_grad=True), torch.ones(16, 8, requires_grad=True)
    with WorkCounter() as counter:
        # Kept: x, the product (once, though two halves of it are) and nothing of the weight.
        _, kept = saved_bytes(lambda: torch.mul(*(x @ weight.T).chunk(2, 1)), [weight])
    assert kept == 4 * (4 * 8 + 4 * 16)
    assert (counter.flops, counter.moved, counter.operators) == (2 * 4 * 8 * 16, 3 * 4 * 4 * 8, 2)


def test_fake_tensors_count_as_real_ones_do_and_a_second_forward_pass_shows():
    settings, spec = sizes("tiny", *SMALL, "train.action_draws=2")
    model = random_training_model(settings, spec, torch.device("cpu"))
    with FlopCounterMode(display=False) as real:
        loss, kept = saved_bytes(synthetic_loss(model, spec, 2, draws=2), model.parameters())
        loss.backward()
    products = sum(n for operator, n in real.get_flop_counts()["Global"].items() if "attention" not in str(operator))
    counted = count_training(settings, spec, 2, compiling=False)
    assert counted["train_tflop_per_sample"] == pytest.approx(products / 2e12, rel=1e-3)
    assert counted["saved_activation_gb_per_sample"] == pytest.approx(kept / 2e9, rel=1e-3)
    again = count_training(
        *sizes("tiny", *SMALL, "train.action_draws=2", "train.activation_checkpointing=true"), 2, False
    )
    assert again["train_tflop_per_sample"] > 1.1 * counted["train_tflop_per_sample"]


def test_a_step_with_its_trace(bench, tmp_path):
    figures = bench("step", *TINY, "train.micro_batch=2", "--repeats=2", "--trace", tmp_path / "trace.json")
    assert figures["samples_per_s"] == pytest.approx(2000 / figures["ms"]["median"], rel=1e-3)
    assert figures["mfu"] == pytest.approx(figures["floor"]["ms"] / figures["ms"]["median"], rel=2e-3)
    assert is_spread(figures["ms"]) and figures["peak_memory_gb"] > 0.1
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"aten::addmm", "aten::_fused_adamw_"} <= names


def test_each_case_runs_though_one_fails(bench):
    each = ["--each", "train.action_draws=0,3", "--each", "train.precision=bf16,fp8"]
    *refused, bf16, fp8 = bench("step", *TINY, "--batch=2", "--repeats=1", *each, status=1)["cases"]
    assert all("train.action_draws" in case["error"] for case in refused)
    assert fp8["case"] == "train.action_draws=3 train.precision=fp8"
    assert [(case["precision"], case["action_draws"]) for case in (bf16, fp8)] == [("bf16", 3), ("fp8", 3)]


def test_a_case_is_not_charged_the_memory_of_an_earlier_one():
    words = [
        "bench",
        "step",
        "--config=tiny",
        "model.width=128",
        "launch.device=cpu",
        "--repeats=1",
        "--each=batch=128,1",
    ]
    large, small = json.loads(wam(*words).stdout)["cases"]
    assert small["peak_memory_gb"] < large["peak_memory_gb"] - 0.2


@pytest.mark.slow
def test_chunks_by_stage(bench, narrow_vae):
    words = [*TINY, "prepare.encoders=Wan-AI/any", "--batch=2", "--repeats=1"]
    cases = bench("chunk", *words, "--each", "model.paradigm=latent,simple,explicit")["cases"]
    for case in cases:
        assert list(case["stages"]) == ["inputs", "vae", "video", "action"]
        assert all(is_spread(stage["ms"]) for stage in [case, *case["stages"].values()])
        floors = [stage["floor_ms"] for name, stage in case["stages"].items() if name != "inputs"]
        assert min(floors) > 0 and sum(floors) == pytest.approx(case["floor"]["ms"], rel=2e-3)


def test_errors_grow_as_precision_falls(bench):
    figures = bench("accuracy", *TINY, "model.layers=2")
    assert 0 < figures["plain_bf16"]["gradients"] < figures["fp8"]["gradients"] < 0.2
    assert 0 < figures["fast_bf16"]["actions"] < 0.02 and "needs a GPU" in figures["fp8"]["actions"]


@pytest.mark.parametrize("name", ["checkpoint", "export"])
def test_storage_benchmarks_tidy_up(bench, s3, name):
    figures = bench(name, "--config=tiny", "model.width=128", "launch.device=cpu", "--repeats=2", "--at", s3)
    assert is_spread(figures["save" if name == "checkpoint" else "export"]["ms"]) and is_spread(figures["load"]["ms"])
    assert figures["gb"] > 0 and figures["load"]["share_of_floor"] > 0
    assert storage.locate(s3)[0].du(s3) == 0


def test_the_floor_is_the_fastest_plain_way_and_reads_a_cold_disk(tmp_path):
    file = str(tmp_path / "file")
    storage.write_bytes(file, bytes(1 << 20))
    floor = PlainCopy()
    before = psutil.Process().io_counters().read_bytes
    floor.read([file], keep=True)
    from_disk = psutil.Process().io_counters().read_bytes - before
    floor.write(str(tmp_path), [5000, 1])
    figures = floor.report([1.0], 1 << 20)["floor"]
    fastest = min(figures["read_ms"].values()) + min(figures["write_ms"].values())
    assert figures["ms"] == pytest.approx(fastest, rel=1e-3) and storage.list_names(str(tmp_path)) == ["file"]
    # A folder in memory has no disk. On any other, the direct reads alone would count half of this.
    assert from_disk == 0 or from_disk >= len(figures["read_ms"]) << 20


@pytest.mark.slow
def test_prepare(bench):
    figures = bench("prepare", "--episodes=1", "--frames=3", "--tile=32", "--repeats=1", "launch.device=cpu")
    assert figures["windows_per_second"] == pytest.approx(3000 / figures["ms"]["median"], rel=2e-3)
    assert min(figures[key] for key in ("share_of_pyav", "peak_mb", "memory_ratio_at_ten_times")) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's scheduling policy")
def test_encoding_as_root_leaves_no_real_time_priority(tmp_path):
    before = os.sched_getscheduler(0)
    write_video(tmp_path / "front.mp4", frames=1, seed=0)
    assert os.sched_getscheduler(0) == before != os.SCHED_FIFO


@pytest.mark.slow
def test_prepare_with_wans_vae(bench, narrow_vae, tmp_path):
    words = ["--config=robotwin", "--episodes=1", "--frames=2", "--repeats=1", "--rate-only", "launch.device=cpu"]
    figures = bench("prepare", *words, "--trace", tmp_path / "trace.json")
    assert figures["windows"] == 2 and figures["share_of_floor"] > 0
    assert "aten::conv" in (tmp_path / "trace.json").read_text()


@pytest.mark.slow
def test_the_server_and_the_loader_at_robotwins_shape(bench):
    served = bench("server", "--config=robotwin", "--requests=2", "model.action_steps=1", "launch.device=cpu")
    assert 0 < served["added_ms"]["median"] < served["round_trip_ms"]["median"]
    with patch.multiple("wamkit.pipeline.bench.synthetic_shards", PARTS=1, STORED_WINDOWS=8):
        loaded = bench("loader", "--config=robotwin", "--workers=0", "--windows=64", "--instructions=2", "--seconds=.1")
    assert loaded["windows"] == 64 and is_spread(loaded["batch_ms"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["step", "--repeats=0"], "not a whole number above 0"),
        (["step", "--each=batch"], "is not NAME=A,B"),
        (["step", "--each=batch=1,many"], "many is not a whole number"),
        (["step", "--trace=/no/such/folder/trace.json"], "cannot be written"),
        (["chunk", "--each=paradigm=latent,simple"], "--each paradigm: there is no such option"),
        (["chunk", "--each=batch=1", "--each=batch=2"], "names batch twice"),
        (["step", "parallel.zero=3"], "parallel.zero would have no effect"),
        (["server", "train.precision=bf16"], "train.precision would have no effect: without --real-size"),
        (["prepare", "--config=libero", "--tile=64"], "leave out --tile"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(words, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        sys.exit(main(["bench", *words]))
    assert stopped.value.code and message in capsys.readouterr().err


def test_gpu_results_are_set_beside_their_targets(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from gpu_targets import summarise

    results = {
        "step": {"samples_per_s": 66},
        "fastwam-step": {"step": {"fastwam": {"samples_per_s": 44}}},
        "chunk": {"ms": {"median": 19, "p99": 23}},
    }
    for name, figures in results.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(figures))
    (tmp_path / "step-fp8.json").touch()  # as a part that failed leaves it
    lines = [line.partition(" (")[0] for line in summarise(tmp_path)["targets"].values()]
    assert lines[:6] == ["66.0: met", "1.5: MISSED", "not measured", "not measured", "19.0: met", "23.0: MISSED"]


@pytest.mark.slow
def test_a_rehearsal_of_gpu_check_keeps_results_when_a_part_fails(tmp_path):
    words = ["--rehearse", f"--out={tmp_path}", f"--fastwam={tmp_path}", "fastwam-step", "step", "train"]
    assert subprocess.run([sys.executable, ROOT / "scripts/gpu_check.py", *words]).returncode == 1
    summary = json.loads((tmp_path / "rehearsal/summary.json").read_text())
    assert list(summary["failed"]) == ["fastwam-step"]
    assert "not a checkout" in (tmp_path / "rehearsal/fastwam-step.log").read_text()
    assert "only rehearsed" in summary["targets"]["step, samples/s"] and summary["train"]["samples_per_s"] > 0
