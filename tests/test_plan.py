"""`wam plan`. The dry run and test_full_width.py compare its memory with that of real runs."""

import json

import numpy as np
import pytest

from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec
from wamkit.launchers.cli import main
from wamkit.pipeline.bench.counts import count_training
from wamkit.pipeline.runtime.plan import assumed_inputs, estimate


def test_the_papers_run_fits_eight_h100s(capsys):
    assert main(["plan", "--config=libero", "launch.processes=8", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["micro_batch"], plan["changes_to_fit"], plan["storage_gb"]["checkpoint"]) == (16, [], 72.2)


def test_the_small_preset_fits_one_24_gb_gpu_and_full_training_does_not():
    plan = estimate(load_settings("libero-24gb"), 1, gpu_gb=24)
    assert plan["changes_to_fit"] == []
    assert 1.02e9 < plan["trained_parameters"] < 1.2e9
    assert estimate(load_settings("libero"), 1, gpu_gb=12)["changes_to_fit"] is None


@pytest.mark.parametrize(("world", "gpu_gb"), [(8, 40), (2, 80), (4, 24)])
def test_a_suggested_layout_fits(world, gpu_gb):
    changes = estimate(load_settings("libero"), world, gpu_gb)["changes_to_fit"]
    assert changes
    assert estimate(load_settings("libero", changes), world, gpu_gb)["memory_gb"]["total"] <= 0.9 * gpu_gb


def times(capsys, *words):
    assert main(["plan", "--config=libero", "train.steps=36000", "--json", *words]) == 0
    plan = json.loads(capsys.readouterr().out)
    return plan, {row["gpus"]: row for row in plan["estimated_times"]}


def test_the_time_is_above_its_floors_and_follows_the_gpu_and_the_network(capsys):
    plan, one_node = times(capsys, "launch.processes=8", "--gpu=H100")
    assert list(one_node) == [8] and one_node[8]["slowest_part"] == "gpu"
    least, most = one_node[8]["step_s"]
    assert 16 * plan["tflop_per_sample"] / 989 < least < most
    assert one_node[8]["run_hours"] == pytest.approx([10 * least, 10 * most], rel=0.05)
    assert times(capsys, "launch.processes=8", "--gpu=a100")[1][8]["step_s"][0] > 2 * least

    words = ["launch.processes=64", "train.global_batch=1024", "--gpu=h100"]
    plan, slow = times(capsys, *words, "--network-gbit=100")
    assert list(slow) == [8, 16, 32, 64, 128, 256, 512] and slow[64]["slowest_part"] == "network"
    assert slow[64]["step_s"][0] > plan["sent_gb_per_step"]["data_parallel"] / 12.5
    assert times(capsys, *words, "--network-gbit=3200")[1][64]["slowest_part"] == "gpu"


def test_on_a_slow_network_it_suggests_the_stage_that_sends_once_a_step(capsys):
    words = ["launch.processes=16", "train.global_batch=1024", "--network-gbit=100"]
    plan, before = times(capsys, *words, "--gpu=h100")
    assert plan["changes_for_speed"] == ["parallel.zero=1"]
    plan, after = times(capsys, *words, "--gpu=h100", "parallel.zero=1")
    assert after[16]["fits"] and after[16]["step_s"][1] < before[16]["step_s"][0] and not plan["changes_for_speed"]
    assert times(capsys, *words, "--gpu=a100-40gb")[0]["changes_for_speed"] == []  # That stage does not fit there.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["launch.processes=16", "--gpu=h100"], "give the rate between nodes"),
        (["--network-gbit=400"], "also needs --gpu"),
        (["--gpu=h100", "parallel.offload=true", "parallel.zero=3"], "cannot be estimated"),
    ],
)
def test_a_time_that_cannot_be_estimated_is_refused(words, message, capsys):
    assert main(["plan", "--config=libero", *words]) == 1
    assert message in capsys.readouterr().err


def test_steps_and_the_size_of_shards_come_from_the_data(small_shards, capsys):
    words = [f"data.shards={small_shards}", "data.validation_share=0", "train.epochs=2"]
    plan = estimate(load_settings("tiny", words), 1)
    assert plan["steps"] == 31  # 2 × 243 windows, 16 at a time
    stored = sum(file.stat().st_size for file in small_shards.rglob("*") if file.is_file())
    assert plan["storage_gb"]["shards"] * 1e9 == pytest.approx(stored, rel=0.2)
    assert main(["plan", *words]) == 0
    assert "This fits 80 GB." in capsys.readouterr().out


@pytest.mark.parametrize(
    "words",
    [
        "train.compile=false",
        "train.compile=false train.action_draws=4 model.paradigm=latent",
        "train.compile=false train.action_draws=4 model.future=zeros",
        pytest.param("train.compile=true", marks=pytest.mark.slow),
        pytest.param("train.compile=true train.action_draws=8", marks=pytest.mark.slow),
    ],
)
def test_the_plan_of_one_more_layer_is_what_the_model_keeps_and_multiplies(words):
    def planned_and_counted(layers):
        settings = load_settings("libero", [f"model.layers={layers}", *words.split()])
        spec = ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))
        plan, counts = estimate(settings, 8), count_training(settings, spec, 16, settings.train.compile)
        planned = [plan["memory_gb"]["activations"] / 16, plan["tflop_per_sample"]]
        return np.array([planned, [counts["saved_activation_gb_per_sample"], counts["train_tflop_per_sample"]]])

    planned, counted = planned_and_counted(3) - planned_and_counted(2)
    print(f"one more layer, GB and TFLOP a sample: planned {planned}, counted {counted}")
    assert planned == pytest.approx(counted, rel=0.05)


def test_fp8_is_planned_as_bf16_is():
    assert estimate(load_settings("libero", ["train.precision=fp8"]), 8) == estimate(load_settings("libero"), 8)
