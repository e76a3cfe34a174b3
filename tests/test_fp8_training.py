"""`train.precision=fp8` through the real engine. A CPU runs torchao's emulation; `make gpu-check` runs its kernels."""

import numpy as np
import pytest
import torch
from ranks import distance, job, launch, tensors_of

from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import read_model
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.pipeline.model import fp8
from wamkit.pipeline.training.metrics import read_metrics
from wamkit.pipeline.training.resume import plan_session

SIZES = ["model.head_dim=32", "model.width=64", "model.ffn=128", "model.action_width=32", "model.action_ffn=64"]
BF16, FP8 = "train.precision=bf16", "train.precision=fp8"
# A micro-batch has 24 video tokens, which is no multiple of 16.
ONE_STEP = ["train.steps=1", "train.clip=1e9", "train.micro_batch=4", "validation.windows=1"]
CURVE = ["train.steps=60", "train.lr=2e-3"]
# Rounding to e4m3 is off by 2.7% of a value on average and to e5m2 by 5.3%, and a gradient passes several of each.
LARGEST_ERROR = 0.1


def gradient_error(run, reference):
    """Of the video expert's blocks. After one step, Adam's first moment is a tenth of the gradient."""
    want = {name: tensor for name, tensor in tensors_of(reference, "exp_avg").items() if ".video.blocks." in name}
    return distance(tensors_of(run, "exp_avg"), want)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_run):
    folder = tmp_path_factory.mktemp("fp8")
    cases = {
        "fp32": ONE_STEP,
        "bf16": [*ONE_STEP, BF16],
        "curve-bf16": [*CURVE, BF16],
        "curve-fp8": [*CURVE, FP8],
        **{f"zero-{stage}": [*ONE_STEP, FP8, f"parallel.zero={stage}"] for stage in (1, 2, 3)},
    }
    jobs = [job(folder / name, *small_run, *SIZES, *words) for name, words in cases.items()]
    jobs.append(job(folder / "spoiled", *small_run, *SIZES, *ONE_STEP, FP8, "train.steps=2", spoil={1: "inf"}))
    launch(1, jobs)
    return folder


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_gradient_is_rounded_and_near_float32(runs, stage):
    bf16, found = (gradient_error(runs / name, runs / "fp32") for name in ("bf16", f"zero-{stage}"))
    print(f"gradient, from float32: bf16 {bf16:.2%}, fp8 {found:.2%}")
    assert 2 * bf16 < found < LARGEST_ERROR


def test_the_loss_falls_as_in_bf16(runs):
    want, got = (
        np.reshape([line["loss"] for line in read_metrics(str(runs / name))], (4, -1)).mean(1)
        for name in ("curve-bf16", "curve-fp8")
    )
    print(f"mean loss in each quarter of the run: bf16 {want.round(3)}, fp8 {got.round(3)}")
    assert got[-1] < 0.9 * got[0]
    assert got == pytest.approx(want, rel=0.01)


def test_scaling_does_not_hide_a_value_that_is_not_finite(runs):
    assert [line["skipped"] for line in read_metrics(str(runs / "spoiled"))] == [True, False]


def test_checkpoints_and_the_model_are_those_of_bf16(runs):
    got, want = (
        {name: (tensor.shape, tensor.dtype) for name, tensor in tensors_of(runs / run).items()}
        for run in ("zero-2", "bf16")
    )
    assert got == want
    export_model(str(runs / "zero-2"), str(runs / "model"))
    assert read_model(str(runs / "model")).config.precision == "bf16"
    assert "fp8" in (runs / "model" / "README.md").read_text()


def test_a_missing_torchao_is_named_before_anything_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(fp8, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"needs torchao; in a clone, run: pip install '\.\[fp8\]'"):
        plan_session(load_settings("tiny", [FP8, f"run.dir={tmp_path}"]))


def test_a_gpu_without_fp8_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    with pytest.raises(UserError, match="which NVIDIA A100 is not"):
        fp8.require_fp8(FP8, torch.device("cuda"))


HAS_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not HAS_FP8, reason="needs a GPU with FP8")]


@pytest.mark.parametrize(
    ("device", "backend", "stage"),
    [
        pytest.param("cpu", "aot_eager_decomp_partition", 3, marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", 2, marks=ON_GPU),
        pytest.param("cuda", "inductor", 3, marks=ON_GPU),
    ],
)
def test_compiled_fp8_blocks(tmp_path, small_run, device, backend, stage):
    words = [*small_run, *SIZES, *ONE_STEP, f"launch.device={device}"]
    compiled = [FP8, "train.compile=true", f"parallel.zero={stage}"]
    launch(1, [job(tmp_path / "fp32", *words), job(tmp_path / "fp8", *words, *compiled, backend=backend)])
    error = gradient_error(tmp_path / "fp8", tmp_path / "fp32")
    print(f"gradient, from float32: {error:.2%}")
    assert 0.01 < error < LARGEST_ERROR
