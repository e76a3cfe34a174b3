"""Every layout, and every resume from one into another, gives the run that one process gives."""

import pytest
from ranks import assert_agree, assert_same_bits, distance, job, launch, tensors_of

from wamkit.checkpoints import store
from wamkit.pipeline.training.metrics import read_metrics

Z0, Z1, Z2, Z3 = (f"parallel.zero={stage}" for stage in range(4))
TENSOR, OFFLOAD, RECOMPUTE = "parallel.tensor=2", "parallel.offload=true", "train.activation_checkpointing=true"
BF16 = "train.precision=bf16"
# Name: processes, and settings. A rank's micro-batch is 2 unless given, so each of these accumulates.
LAYOUTS = {
    "micro-batch-1": (1, ["train.micro_batch=1"]),
    "zero-0": (2, [Z0]),
    "zero-1": (2, [Z1]),
    "zero-1-micro-batch-4": (2, [Z1, "train.micro_batch=4"]),
    "zero-2": (2, [Z2]),
    "zero-2-recompute": (2, [Z2, RECOMPUTE, "validation.every=5", "parallel.bucket=1"]),
    "zero-3": (2, [Z3, "validation.every=5"]),
    "zero-1-offload": (2, [Z1, OFFLOAD]),
    "zero-2-offload-recompute": (2, [Z2, OFFLOAD, RECOMPUTE]),
    "zero-3-offload-recompute": (2, [Z3, OFFLOAD, RECOMPUTE]),
    "tensor-2": (2, [TENSOR]),
    "tensor-2-offload-recompute": (2, [TENSOR, Z2, OFFLOAD, RECOMPUTE]),
    "tensor-2-data-2-zero-1": (4, [TENSOR, Z1]),
    "tensor-2-data-2-zero-2": (4, [TENSOR, Z2]),
    "tensor-2-data-2-zero-3": (4, [TENSOR, Z3]),
}
# Name: legs, each of processes, settings and the step after which it is stopped.
RESUMES = {
    "2-1-4": [(2, [Z2], 3), (1, [], 6), (4, [Z1], None)],
    "zero-3-tensor-2-to-one": [(2, [Z3, TENSOR], 4), (1, [], None)],
    "one-to-zero-3-tensor-2": [(1, [], 4), (4, [Z3, TENSOR], None)],
}
REPEATS = {"zero-2": [Z2], "zero-3": [Z3], "bf16-zero-1": [BF16, Z1], "bf16-zero-3-tensor-2": [BF16, Z3, TENSOR]}
SPOILED = {"zero-0": [Z0], "zero-1": [Z1], "zero-2": [Z2], "zero-3": [Z3], "bf16-zero-1": [BF16, Z1]}
SPOILED |= {"bf16-zero-2": [BF16, Z2], "zero-2-offload": [Z2, OFFLOAD], "bf16-zero-2-offload": [BF16, Z2, OFFLOAD]}
SUMMED = {
    "zero-1": [Z1],
    "zero-2": [Z2],
    "zero-3": [Z3],
    "zero-1-offload": [Z1, OFFLOAD],
    "zero-2-offload": [Z2, OFFLOAD],
    "zero-3-offload": [Z3, OFFLOAD],
}
SENT_AS = {"fp32": [], "bf16": ["parallel.communication=bf16"]}
CLIP = 0.25
# CI has time for each stage, tensor parallelism and offload once, and for all that the default ZeRO 2 does.
IN_CI = {"one", "zero-0", "zero-1", "zero-2", "zero-2-recompute", "zero-3", "zero-2-offload-recompute", "tensor-2"}
IN_CI |= {"tensor-2-data-2-zero-2", "2-1-4", "zero-3-tensor-2-to-one", "zero-2-resumed"}
IN_CI |= {"spoiled-zero-1", "spoiled-bf16-zero-2", "sum-fp32", "sum-bf16", "sum-zero-2"}


def cases(names, run="{}"):
    """Marks each name as slow unless its `run` is in CI."""
    return [name if run.format(name) in IN_CI else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, small_run):
    is_thorough = any(item.get_closest_marker("slow") for item in request.session.items if item.path == request.path)
    folder = tmp_path_factory.mktemp("layouts")
    jobs = {2: [], 1: [], 4: []}

    def add(processes, name, *words, **script):
        common = [*small_run, "train.steps=10", "train.micro_batch=2", f"train.clip={CLIP}"]
        if is_thorough or name in IN_CI:
            jobs[processes].append(job(folder / name, *common, *words, **script))

    add(1, "one", "train.micro_batch=8", "validation.every=0")
    for name, (processes, words) in LAYOUTS.items():
        add(processes, name, *words)
    for name, legs in RESUMES.items():
        for processes, words, stop_after in legs:
            add(processes, name, *words, stop_after=stop_after)
    for name, words in REPEATS.items():
        if name not in LAYOUTS:
            add(2, name, *words, "train.steps=3")
        for stop_after in (2, None):
            add(2, f"{name}-resumed", *words, *["train.steps=3"] * (name not in LAYOUTS), stop_after=stop_after)
    quick = ["validation.windows=1", "checkpoint.every=1", "checkpoint.keep=9", "model.layers=1"]
    for name, words in SPOILED.items():
        add(
            2, f"spoiled-{name}", *words, *quick, "train.steps=9", spoil={1: 1e4, 2: "nan", 4: "inf", 5: 1e30, 6: "nan"}
        )
    one_step = [*quick, "train.steps=1", "train.clip=1e9", "train.global_batch=64"]
    add(1, "sum-fp32", *one_step, "train.micro_batch=64")
    add(1, "sum-bf16", *one_step, "train.micro_batch=64", BF16)
    for name, words in SUMMED.items():
        add(1, f"sum-{name}", *one_step, "train.micro_batch=1", BF16, *words)
    for name, words in SENT_AS.items():
        add(4, f"sum-sent-as-{name}", *one_step, "train.micro_batch=16", BF16, Z2, *words)
    for processes, these in jobs.items():
        launch(processes, these)
    return folder


def test_the_reference_run_clips_at_every_step(runs):
    assert min(line["grad_norm"] for line in read_metrics(str(runs / "one"))) > CLIP


@pytest.mark.parametrize("name", cases([*LAYOUTS, *RESUMES]))
def test_it_agrees_with_one_process(runs, name):
    assert_agree(runs / name, runs / "one")


@pytest.mark.parametrize("name", cases(RESUMES))
def test_a_stop_on_one_rank_saves_that_step(runs, name):
    assert store.committed_steps(str(runs / name)) == [stop or 10 for _, _, stop in RESUMES[name]]


@pytest.mark.parametrize("name", cases(REPEATS, "{}-resumed"))
def test_a_resume_in_the_same_layout_gives_the_same_bits(runs, name):
    assert store.committed_steps(str(runs / f"{name}-resumed"))[0] == 2
    assert_same_bits(runs / f"{name}-resumed", runs / name)


@pytest.mark.parametrize("name", cases(SPOILED, "spoiled-{}"))
def test_a_huge_gradient_is_clipped(runs, name):
    run = runs / f"spoiled-{name}"
    assert read_metrics(str(run))[0]["grad_norm"] > 1000
    # After one step, Adam's first moment is a tenth of the gradient that it was given.
    moment = sum(tensor.square().sum() for tensor in tensors_of(run, "exp_avg", 1).values()).sqrt()
    assert float(moment) == pytest.approx(0.1 * CLIP, rel=1e-3)


@pytest.mark.parametrize("name", cases(SPOILED, "spoiled-{}"))
def test_steps_that_are_not_finite_change_nothing_and_three_stop_the_run(runs, name):
    run = runs / f"spoiled-{name}"
    lines = read_metrics(str(run))
    assert [line["skipped"] for line in lines] == [False, True, False, True, True, True]
    assert all(line["grad_norm"] is None for line in lines if line["skipped"])
    assert "not finite in steps 4 to 6" in run.with_name(f"{run.name}.error.txt").read_text()
    for kind in store.KINDS:
        assert distance(tensors_of(run, kind, 2), tensors_of(run, kind, 1)) == 0
        assert distance(tensors_of(run, kind, 3), tensors_of(run, kind, 2)) > 0
        assert distance(tensors_of(run, kind, 5), tensors_of(run, kind, 3)) == 0
    assert store.latest_checkpoint(str(run)).manifest.progress.updates == 2


@pytest.mark.parametrize("name", cases(SUMMED, "sum-{}"))
def test_bf16_gradients_lose_little_over_64_micro_batches(runs, name):
    exact, whole, summed = (tensors_of(runs / f"sum-{run}", "exp_avg") for run in ("fp32", "bf16", name))
    print(f"from float32: {distance(whole, exact):.2e} in one batch, {distance(summed, exact):.2e} in 64")
    assert 0 < distance(summed, exact) <= 2 * distance(whole, exact)


@pytest.mark.slow
def test_gradients_sent_in_bf16_gain_less_error_than_they_have_already(runs):
    exact, plain, rounded = (
        tensors_of(runs / f"sum-{run}", "exp_avg") for run in ("fp32", "sent-as-fp32", "sent-as-bf16")
    )
    print(f"from float32: {distance(plain, exact):.2e} sent as float32, {distance(rounded, exact):.2e} as bf16")
    print(f"from each other: {distance(rounded, plain):.2e}")
    assert 0 < distance(rounded, plain) < distance(plain, exact)
