"""Runs of several robots, of video alone, with a frozen video expert and with two rates, in many layouts."""

import json
import shutil

import pytest
import torch
from ranks import assert_agree, assert_same_bits, distance, job, launch, tensors_of
from support import DATA

from wamkit.checkpoints import store
from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.summary import describe_run
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.launchers.cli import main
from wamkit.pipeline.data.batches import validation_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.normalization import Normalizer
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.model.weights import load_weights
from wamkit.pipeline.runtime.plan import estimate
from wamkit.pipeline.training.metrics import read_metrics
from wamkit.pipeline.training.resume import plan_session
from wamkit.pipeline.training.teacher import required_settings

Z0, Z1, Z2, Z3 = (f"parallel.zero={stage}" for stage in range(4))
TENSOR = "parallel.tensor=2"
KINDS = ("robots", "video", "frozen", "rates")
# Each run is stopped after every second step, and goes on in the next of these layouts.
LEGS = [[Z3], [Z2, TENSOR], [Z1, "train.activation_checkpointing=true"]]
STEPS = 2 * len(LEGS)
VIDEO = "mixtures.video."


@pytest.fixture(scope="module")
def words(tmp_path_factory, small_run, small_shards):
    """The settings of each kind of run, and the folder of the runs."""
    folder = tmp_path_factory.mktemp("controls")
    # Beside the first robot, one has more action values and a taller image, and one has no state.
    others = {
        "wide": ["prepare.action=[action,observation.state]", "prepare.tile_height=64"],
        "numb": ["prepare.state=none"],
    }
    for name, options in others.items():
        sizes = ["prepare.tile_height=32", "prepare.tile_width=32", "prepare.text_len=12", f"prepare.name={name}"]
        assert main(["prepare", str(DATA / "colours_v30"), f"--out={folder / name}", *sizes, *options]) == 0
    common = [*small_run, "model.layers=1", f"train.steps={STEPS}", "train.micro_batch=2", "validation.windows=6"]
    robots = [*common, f"data.shards=[{small_shards},{folder}/wide,{folder}/numb]"]
    return folder, {
        "robots": [*robots, "checkpoint.milestone_every=3", "checkpoint.keep=1"],
        "video": [*common, "data.video_only=all"],
        "frozen": [*robots, f"model.init={folder}/robots", "model.freeze_video=true"],
        "rates": [*common, "train.video_lr=1e-4", "train.schedule=wsd", "train.decay_share=0.4"],
        "plain": common,
    }


def distilling_jobs(folder, robots):
    """The model of three robots is distilled in one layout, and through two others."""
    required = required_settings(f"{folder}/robots", spec_of(robots))
    words = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in required.items()]
    words = [*robots, *words, "train.steps=3", "train.objective_args={teacher_steps: 2, decay: 0.5}"]
    return [
        job(folder / "distilled", *words, Z0, "train.micro_batch=4"),
        job(folder / "distilled-moved", *words, Z2, stop_after=1),
        job(folder / "distilled-moved", *words, Z1, "train.activation_checkpointing=true"),
    ]


def spec_of(words):
    settings = load_settings("tiny", words)
    return TrainingData(settings.data, 0).spec(settings.model.architecture)


@pytest.fixture(scope="module")
def runs(words):
    folder, words = words
    jobs = []
    for kind in KINDS:
        jobs.append(job(folder / kind, *words[kind], Z0, "train.micro_batch=4"))
        for number, layout in enumerate(LEGS, 1):
            jobs.append(job(folder / f"{kind}-moved", *words[kind], *layout, stop_after=2 * number))
        jobs += [job(folder / f"{kind}-resumed", *words[kind], Z0, "train.micro_batch=4", stop_after=n) for n in (3, 9)]
    first = ["train.steps=1", "train.warmup_share=0"]
    jobs.append(job(folder / "from-video", *words["plain"], *first, f"model.init={folder}/video"))
    # Another split has slightly different statistics, as the next day's data would.
    for name, init in {"tuesday": "rates", "from-milestone": "robots/milestones/step-00000003"}.items():
        jobs.append(job(folder / name, *words["plain"], *first, f"model.init={folder}/{init}", "data.split_seed=5"))
    constant = [*words["plain"], "train.schedule=constant", "train.warmup_share=0.5"]
    jobs += [job(folder / "lengthened", *constant, f"train.steps={n}", stop_after=n // 10 + 2) for n in (2, 20, 40)]
    jobs += distilling_jobs(folder, words["robots"])
    launch(2, jobs)
    assert not [file.read_text() for file in folder.glob("*.error.txt")]
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_resumes_through_other_layouts_agree_with_an_unbroken_run(runs, kind):
    assert_agree(runs / f"{kind}-moved", runs / kind)
    got, want = (read_metrics(str(runs / name))[-1] for name in (f"{kind}-moved", kind))
    validation = [key for key in want if key.startswith("validation") or "mse" in key]
    assert [got[key] for key in validation] == pytest.approx([want[key] for key in validation], rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_resumes_to_the_same_bits(runs, kind):
    assert_same_bits(runs / f"{kind}-resumed", runs / kind)


def test_a_distillation_of_several_robots_agrees_through_other_layouts(runs):
    assert_agree(runs / "distilled-moved", runs / "distilled")
    moved, unbroken = (tensors_of(runs / name, "average") for name in ("distilled-moved", "distilled"))
    assert distance(moved, unbroken) <= 1e-5 < distance(tensors_of(runs / "robots"), unbroken)


def test_each_robots_error_is_that_of_its_own_model_in_its_own_units(runs, words):
    settings = load_settings("tiny", words[1]["robots"])
    dataset, whole = TrainingData(settings.data, 0), read_model(runs / "robots")
    metrics = read_metrics(str(runs / "robots"))[-1]
    assert "action_mse" not in metrics and len(whole.spec.robots) == 3
    for number, robot in enumerate(whole.spec.robots):
        own = whole.for_robot(robot.name)
        model = load_weights(WorldActionModel.on_meta(own.spec), own.tensors(), torch.device("cpu"), torch.float32, "")
        ((batch, noise),) = validation_batches(dataset, whole.spec, [range(2)], number)
        conditions = batch.conditions._replace(state=batch.conditions.state[:, : robot.inputs.state_dim])
        real, start = (values[..., : robot.inputs.action_dim] for values in (batch.actions, noise.action[:, 0]))
        actions = sample(model, batch.latents[:, :, :1], conditions, noise.video, start).actions
        units = Normalizer(robot.scaling.action, robot.scaling.mode).unnormalize
        error = (units(actions) - units(real))[batch.action_mask].square().mean()
        assert metrics[f"action_mse/{robot.name}"] == pytest.approx(float(error), rel=1e-5)
    losses = [metrics[f"validation_loss/{robot.name}"] for robot in whole.spec.robots]
    assert metrics["validation_loss"] == pytest.approx(sum(losses) / 3)


def test_video_alone_trains_and_stores_only_the_video_expert(runs, words):
    assert all(name.startswith(VIDEO) for name in tensors_of(runs / "video"))
    lines = read_metrics(str(runs / "video"))
    assert all(line["loss"] == pytest.approx(3 * line["loss_video"]) and not line["loss_action"] for line in lines)
    assert any(line["tau1_share"] for line in lines)
    assert lines[-1]["validation_loss"] > 0 and "action_mse" not in lines[-1]
    assert (runs / "video" / "future" / f"step-{STEPS:08d}.png").exists()
    plan = estimate(load_settings("tiny", words[1]["video"]), 1)
    assert plan["parameters"] == sum(tensor.numel() for tensor in tensors_of(runs / "video").values())
    video = tensors_of(runs / "video")
    assert 0 < distance(tensors_of(runs / "from-video"), video) < 0.05


def test_a_frozen_video_expert_is_stored_once_and_exported_unchanged(runs, tmp_path):
    for kind in store.KINDS:
        assert all(name.startswith("mixtures.action.") for name in tensors_of(runs / "frozen-moved", kind))
    export_model(str(runs / "frozen-moved"), str(tmp_path / "model"))
    before, after = tensors_of(runs / "robots"), read_model(tmp_path / "model").tensors()
    assert {name for name in before if not after[name].equal(before[name])} == tensors_of(runs / "frozen").keys()


def test_each_expert_moves_at_its_own_rate(runs):
    first = read_metrics(str(runs / "rates-moved"))[0]
    assert (first["lr"], first["lr_video"]) == pytest.approx((2e-3, 1e-4))
    # Adam moves a weight by at most about the rate in each step, and some weight by nearly that.
    before, after = (tensors_of(runs / "rates-moved", step=step) for step in (2, 4))
    for is_video, rate in [(True, 1e-4), (False, 2e-3)]:
        largest = max((after[n] - before[n]).abs().max() for n in before if n.startswith(VIDEO) == is_video)
        assert largest == pytest.approx(2 * rate, rel=0.1)


def test_a_lengthened_constant_run_does_not_warm_up_again(runs):
    assert [line["lr"] for line in read_metrics(str(runs / "lengthened"))] == [2e-3] * 6


def test_milestones_are_the_weights_of_their_steps_and_outlive_pruning(runs, words, tmp_path):
    run = runs / "robots-moved"
    assert (describe_run(str(run))["checkpoints"], describe_run(str(run))["milestones"]) == ([6], [3, 6])
    assert not list(run.glob("milestones/*/exp_avg*"))
    assert distance(tensors_of(run / "milestones" / "step-00000006"), tensors_of(run)) == 0
    export_model(str(run), str(tmp_path / "model"), step=3)
    assert distance(read_model(tmp_path / "model").tensors(), tensors_of(run)) > 0
    assert distance(read_model(tmp_path / "model").tensors(), tensors_of(runs / "robots", step=3)) <= 1e-5
    planned = estimate(load_settings("tiny", words[1]["robots"]), 1)["storage_gb"]["milestones"]
    assert planned == pytest.approx(2 * 4e-9 * sum(tensor.numel() for tensor in tensors_of(run).values()), rel=0.01)


def test_a_run_never_resumes_from_a_milestone(runs, words, tmp_path):
    run = shutil.copytree(runs / "robots", tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="none that is whole"):
        plan_session(load_settings("tiny", [*words[1]["robots"], f"run.dir={run}"]))
    assert read_model(run / "milestones" / "step-00000003").config.origin.step == 3


def test_a_run_that_starts_from_a_run_keeps_its_statistics_and_records_the_checkpoint(runs, words):
    monday, tuesday, single = (store.read_run(str(runs / name)) for name in ("rates", "tuesday", "from-milestone"))
    measured = TrainingData(load_settings("tiny", [*words[1]["plain"], "data.split_seed=5"]).data, 0).scaling()
    assert monday.spec.scaling == tuesday.spec.scaling != measured
    assert tuesday.init_checkpoint == store.checkpoint_url(str(runs / "rates"), STEPS)
    assert single.spec.scaling == store.read_run(str(runs / "robots")).spec.robots[0].scaling


@pytest.mark.parametrize(
    ("kind", "extra", "message"),
    [
        ("video", ["train.action_lr=1e-3"], "train.action_lr would have no effect"),
        ("video", ["model.future=zeros"], "model.future would have no effect"),
        ("video", ["model.freeze_video=true", "model.init=x"], "leaves nothing to train"),
        ("frozen", ["data.video_only=wide"], "teach nothing"),
        ("frozen", ["model.lora_rank=2"], "choose one"),
        ("frozen", ["model.init=null"], "random weights"),
        ("frozen", ["train.video_lr=1e-3"], "train.video_lr would have no effect"),
        ("rates", ["train.action_lr=1e-3"], "train.lr would have no effect"),
        ("rates", ["train.schedule=cosine"], "train.decay_share would have no effect"),
        ("rates", ["train.warmup_share=0.7"], "more than the whole run"),
        ("plain", ["train.schedule=constant", "train.final_lr_share=0.1"], "train.final_lr_share would have no effect"),
        ("plain", ["model.init=RUN"], "run.dir itself"),
        ("plain", ["model.init=RUN/milestones/step-00000003"], "run.dir itself"),
    ],
)
def test_void_combinations_are_refused(words, tmp_path, kind, extra, message):
    extra = [word.replace("RUN", str(tmp_path)) for word in extra]
    with pytest.raises(UserError, match=message):
        plan_session(load_settings("tiny", [*words[1][kind], *extra, f"run.dir={tmp_path}"]))
