"""A user's objectives and callbacks, through the real trainer on one and two ranks."""

import json
import re
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from made_models import make_spec
from ranks import assert_agree, assert_same_bits, job, launch
from support import ROOT

from wamkit.checkpoints import store
from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.metrics import read_metrics
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.study.plan import shapes_result
from wamkit.pipeline.training.extensions import check_extensions, load_objective
from wamkit.pipeline.training.resume import plan_session

SMOOTH = "train.objective=training_extensions:Smooth"
FAULTY = "train.objective=training_extensions:Faulty"
LOOKS_FIRST = "train.objective=training_extensions:LooksFirst"
SPOILS_PEER = "train.objective=training_extensions:SpoilsOnePeer"
DIARY = "train.callbacks=training_extensions:Diary"
OBJECTIVES = {
    "smooth": [SMOOTH, "train.objective_args={weight: 0.5}"],
    "one_step": ["train.objective=training_extensions:OneStep"],
}
FROM_DOCS = {
    "docs_smooth": ["train.objective=from_docs:SmoothLoss", "train.objective_args={weight: 0.5}"],
    "docs_one_step": ["train.objective=from_docs:OneStep", "train.callbacks=from_docs:NoteBest"],
}
LAYOUTS = {f"zero{stage}": [f"parallel.zero={stage}"] for stage in (1, 2, 3)} | {"tensor": ["parallel.tensor=2"]}
FAULTS = {
    "tensor": "must return a dict of losses",
    "mean": r"total as torch.float32 of shape \[\] on cpu; each loss must be .* of shape \[2\]",
    "detached": "a total with no gradient",
    "clash": "the metrics have a loss_video_tau1",
    "by_rank": "rank0 on rank 0, but total, video, action, rank1 on rank 1",
    "by_step": "trainingFalse at first, but total, video, action, trainingTrue later",
    "hidden": "trainable parameters outside the model",
}


@pytest.fixture(scope="module")
def common(small_run):
    return [*small_run, "model.layers=1", "train.steps=3", "train.micro_batch=2", "validation.windows=2"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, common):
    folder = tmp_path_factory.mktemp("extensions")
    pages = "".join((ROOT / f"docs/extending/{page}.md").read_text() for page in ("objectives", "callbacks"))
    (folder / "from_docs.py").write_text("".join(re.findall(r"```python\n(.*?)```", pages, re.DOTALL)))
    with chdir(folder):
        launch(1, [job(folder / name, *common, *words) for name, words in (OBJECTIVES | FROM_DOCS).items()])
    # These come first, since ZeRO 3 leaves a replacement for `F.linear` in the process, which has no jvp.
    jobs = [
        job(folder / mode, *common, LOOKS_FIRST, f"train.objective_args={{mode: {mode}}}", "parallel.zero=2")
        for mode in ("plain", "inference", "jvp")
    ]
    jobs += [
        job(folder / f"{name}-{layout}", *common, *words, *split)
        for name, words in OBJECTIVES.items()
        for layout, split in LAYOUTS.items()
    ]
    jobs += [job(folder / fault, *common, FAULTY, f"train.objective_args={{fault: {fault}}}") for fault in FAULTS]
    jobs += [
        job(folder / "watched", *common, DIARY, "checkpoint.every=1", "checkpoint.keep=1", "validation.every=2"),
        job(folder / "weightless", *common, SMOOTH, "train.objective_args={weight: 0}"),
        job(folder / "unstarted", *common, "train.callbacks=training_extensions:FailsAtStart"),
        job(folder / "failed", *common, f"{DIARY},training_extensions:FailsInStep1"),
        job(folder / "failed", *common, DIARY),
        job(folder / "peer", *common, SPOILS_PEER, "parallel.zero=2", "parallel.tensor=2", "train.steps=1"),
    ]
    launch(2, jobs)
    return folder


def diary_of(run_dir):
    return [json.loads(line) for line in Path(f"{run_dir}.diary").read_text().splitlines()]


def test_an_added_term_is_trained_and_logged_by_name(runs):
    lines = read_metrics(str(runs / "smooth"))
    for prefix, line in [*(("", line) for line in lines), ("validation_", lines[-1])]:
        video, action, smooth = (line[f"{prefix}loss_{name}"] for name in ("video", "action", "smooth"))
        assert line[f"{prefix}loss"] == pytest.approx(3 * video + action + 0.5 * smooth)
    without = read_metrics(str(runs / "weightless"))
    assert lines[0]["loss_smooth"] == pytest.approx(without[0]["loss_smooth"])
    assert lines[-1]["loss_smooth"] < without[-1]["loss_smooth"]


def test_a_term_without_weight_changes_no_bit(runs):
    assert_same_bits(runs / "weightless", runs / "watched")


def test_the_examples_in_the_docs_work(runs):
    assert_same_bits(runs / "docs_smooth", runs / "smooth")
    last = read_metrics(str(runs / "docs_one_step"))[-1]
    note = json.loads((runs / "docs_one_step" / "best.json").read_text())
    assert note == {"step": 3, "action_mse": last["action_mse"]}


def test_the_right_velocity_predicts_the_clean_data():
    spec = make_spec()
    batch, noise = synthetic_batch(spec, 3, draws=2)
    future, actions = batch.latents[:, :, 1:], batch.actions[:, None].expand_as(noise.action)
    output = FlowLoss(spec.architecture).predict(
        lambda *_: (noise.video - future, noise.action - actions), batch, noise
    )
    torch.testing.assert_close((output.predicted_future, output.predicted_actions), (future, actions))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_agrees_in_every_layout(runs, name, layout):
    assert_agree(runs / f"{name}-{layout}", runs / name)


def test_an_objective_logs_only_its_own_losses(runs):
    line = read_metrics(str(runs / "one_step"))[-1]
    assert [key for key in line if "loss" in key] == ["loss", "validation_loss"]
    assert not line["skipped"]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_model_folder_does_not_name_the_objective(runs, name, tmp_path):
    export_model(str(runs / name), str(tmp_path / "model"))
    files = [file for file in (tmp_path / "model").rglob("*") if file.is_file()]
    assert files
    assert not any(b"training_extensions" in file.read_bytes() for file in files)


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_losses_are_refused_before_any_update(runs, fault):
    assert re.search(FAULTS[fault], (runs / f"{fault}.error.txt").read_text())
    assert not read_metrics(str(runs / fault))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.objective=flwo"], "did you mean flow"),
        (["train.objective_args={weight: 1}"], "train.objective=flow has no argument weight; it takes none"),
        ([SMOOTH], "needs weight"),
        ([SMOOTH, "train.objective_args={wieght: 1}"], "did you mean weight"),
        ([SMOOTH, "train.objective_args={weight: heavy}"], "weight cannot be 'heavy'"),
        ([SMOOTH, "train.objective_args={weight: -1}"], "must not be negative"),
        ([FAULTY, "train.objective_args={fault: head}"], "trainable parameters of its own, in heads"),
        (["train.callbacks=training_extensions:Smooth"], "should be a subclass of wamkit.Callback"),
        (["train.callbacks=training_extensions:Misspelt"], "did you mean on_checkpoint"),
        (["train.callbacks=training_extensions:WrongArguments"], r"on_checkpoint\(self, step, url\)"),
        (["train.callbacks=training_extensions:NeedsArguments"], "without arguments"),
    ],
)
def test_a_faulty_extension_is_refused_before_the_data_is_read(tmp_path, words, message):
    settings = load_settings("tiny", [f"run.dir={tmp_path}", *words])
    for check in (check_extensions, plan_session):
        with pytest.raises(UserError, match=message):
            check(settings)


def test_arguments_get_their_annotated_types():
    assert load_objective(load_settings("tiny", [SMOOTH, "train.objective_args={weight: 1e-2}"])).weight == 0.01


@pytest.mark.parametrize("words", [[], [SMOOTH, "train.objective_args={weight: 1}"]])
def test_a_resume_with_another_objective_is_refused(runs, common, words):
    settings = [*common, f"run.dir={runs / 'smooth'}", "train.steps=9", *words]
    with pytest.raises(UserError, match=r"train.objective_args: \{'weight': 0.5\} →"):
        plan_session(load_settings("tiny", settings))


def test_callbacks_may_change_on_a_finished_run_and_in_a_study(runs, common):
    assert plan_session(load_settings("tiny", [*common, f"run.dir={runs / 'watched'}"])).progress.step == 3
    assert not shapes_result("train.callbacks")
    assert shapes_result("train.objective")


def test_a_callback_hears_of_everything_once(runs):
    diary = diary_of(runs / "watched")
    steps = [["step", line["step"], line["loss"]] for line in read_metrics(str(runs / "watched"))]
    assert [entry for entry in diary if entry[0] != "checkpoint"] == [
        ["start", 0, 3],
        *steps[:2],
        ["validation", 2, True],
        steps[2],
        ["validation", 3, True],
        ["end", 3, True],
    ]
    assert [entry[1:] for entry in diary[:-1] if entry[0] == "checkpoint"] == [[1, True], [2, True], [3, True]]


def test_a_failing_callback_stops_all_ranks_and_loses_nothing(runs):
    message = (runs / "failed.error.txt").read_text()
    assert "training_extensions:FailsInStep1 failed in on_step (KeyError: 'oops')" in message
    starts_and_ends = [entry for entry in diary_of(runs / "failed") if entry[0] in ("start", "end")]
    assert starts_and_ends == [["start", 0, 3], ["end", 2, False], ["start", 2, 3], ["end", 3, True]]
    assert_same_bits(runs / "failed", runs / "watched")

    assert "FailsAtStart failed in on_start" in (runs / "unstarted.error.txt").read_text()
    assert not store.committed_steps(str(runs / "unstarted"))


AGAIN = """
import sys, threading
import torch.distributed as dist
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.pipeline.training.loop import train
from wamkit.pipeline.training.ranks import Placement, join_ranks

folder, *words = sys.argv[1:]
for number, more in enumerate([["train.callbacks=training_extensions:FailsInStep1"], [], ["train.steps=4"]]):
    settings = load_settings("tiny", [*words, f"run.dir={folder}/run", "parallel.zero=2", *more])
    try:
        with join_ranks(Placement(0, 1, 0, f"file://{folder}/ranks{number}"), settings) as ranks:
            print(train(settings, ranks, threading.Event()))
    except UserError:
        print("failed")
    assert not dist.is_initialized()
"""


def test_one_process_trains_again_after_an_error_and_after_a_finished_job(tmp_path, common):
    command = [sys.executable, "-c", AGAIN, str(tmp_path), *common]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.stdout.split() == ["failed", "True", "True"], done.stderr
    assert len(read_metrics(str(tmp_path / "run"))) == 4


@pytest.mark.parametrize("mode", ["inference", "jvp"])
def test_weights_that_zero_2_first_gathers_in_another_mode_are_still_trained(runs, mode):
    assert_agree(runs / mode, runs / "plain")


def test_a_gradient_that_is_not_finite_on_one_tensor_parallel_peer_skips_the_step(runs):
    assert [line["skipped"] for line in read_metrics(str(runs / "peer"))] == [True]
