"""`wam distill`: its loss, its average, what it exports and what it refuses. Ranks are in test_training_controls.py."""

import json
import shutil

import pytest
import torch
from made_models import lively_weights, make_model, make_spec, observe
from made_robots import add_robot
from ranks import assert_same_bits, tensors_of

import wamkit
from wamkit.checkpoints.folder import read_model
from wamkit.configs.errors import UserError
from wamkit.configs.spec import ModelSpec, RobotSpec
from wamkit.launchers.cli import main
from wamkit.launchers.workflows.distilling import student_settings
from wamkit.pipeline.model.consistency import ConsistencyLoss, DistillationModels
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import load_weights
from wamkit.pipeline.training import loop

SHORT = ["train.steps=4", "train.global_batch=4", "validation.windows=2", "launch.device=cpu"]


@pytest.mark.parametrize("paradigm", ["simple", "latent"])
def test_the_loss_is_the_method_written_out_with_whole_forward_passes(paradigm):
    spec = make_spec(layers=2, max_delay=5, paradigm=paradigm)
    weights = lively_weights(spec)

    def model(scale):
        own = {name: w * scale if "action.blocks" in name and ".ffn." in name else w for name, w in weights.items()}
        return load_weights(WorldActionModel.on_meta(spec), own, torch.device("cpu"), torch.float32, "")

    student, teacher, average = model(1.0), model(1.3), model(0.7)
    batch, noise = synthetic_batch(spec, 3, draws=2)
    batch.action_is_pad[0, 20:] = True
    u = torch.tensor([[1.0, 0.05], [0.5, 0.8], [0.3, 0.11]])
    t, s = (5 * level / (1 + 4 * level) for level in (u, (u - 0.1).clamp(min=0)))
    is_prefix = torch.arange(32) < torch.tensor([[0], [2], [5]])
    noise = noise._replace(tau_action=t, is_prefix=is_prefix)
    clean = batch.actions[:, None]

    def velocity(network, x, tau):
        latents = torch.cat([batch.latents[:, :, :1], noise.video], 2)
        return network(latents, x, torch.ones(3), tau, batch.conditions, is_prefix)[1]

    def moved(x, by, length):
        return torch.where(is_prefix[:, None, :, None], clean, x - length[..., None, None] * by)

    x = moved(clean, clean - noise.action, t)
    lower = moved(x, velocity(teacher, x, t), t - s)
    delta = moved(x, velocity(student, x, t), t) - moved(lower, velocity(average, lower, s), s)
    end = x
    for step in range(10):
        end = moved(end, velocity(teacher, end, t * (10 - step) / 10), t / 10)
    anchor = (velocity(student, x, t) - (x - end) / t[..., None, None]).square()
    each = (delta.square() + 1e-6).sqrt() - 1e-3 + 0.2 * anchor
    expected = torch.stack([each[0, :, :20].mean(), each[1, :, 2:].mean(), each[2, :, 5:].mean()])

    loss = ConsistencyLoss(spec.architecture)
    loss.models = DistillationModels(student, teacher, average)
    total = loss(student.action, batch, noise)["total"]
    torch.testing.assert_close(total, expected, rtol=1e-5, atol=0)
    total.sum().backward()
    assert all(weight.grad is None for other in (teacher, average, student.video) for weight in other.parameters())


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, small_run):
    folder = tmp_path_factory.mktemp("teacher")
    own = ["model.max_delay=3", "data.normalization=meanstd", "run.seed=7", "train.steps=2", f"run.dir={folder}/run"]
    wamkit.train(wamkit.load_settings("tiny", [*small_run, *own]))
    return wamkit.export(folder / "run", folder / "model")


@pytest.fixture
def distill(teacher, small_shards, tmp_path, capsys):
    """Runs the command, and gives what it printed."""

    def distill(*words, model=teacher, run="run", status=0):
        common = [f"data.shards={small_shards}", f"run.dir={tmp_path / run}", *SHORT]
        assert main(["distill", str(model), *common, *words]) == status
        return "".join(capsys.readouterr())

    return distill


def test_the_result_is_the_moving_average_as_an_ordinary_one_step_model(distill, teacher, tmp_path):
    words = ["checkpoint.every=1", "checkpoint.milestone_every=4", "train.objective_args={decay: 0.75}"]
    assert "Give train.steps=200 or more" in distill(*words)
    run = tmp_path / "run"
    before, student, after = tensors_of(run, "average", 3), tensors_of(run, "weights", 4), tensors_of(run, "average", 4)
    torch.testing.assert_close(after, {name: 0.75 * before[name] + 0.25 * student[name] for name in after})

    old, new = read_model(teacher), read_model(run / "model")
    assert all(not after[name].equal(old.tensors()[name]) for name in after)
    for model in (new, read_model(run), read_model(run / "milestones/step-00000004")):
        torch.testing.assert_close(dict(model.tensors()), dict(old.tensors()) | after, rtol=0, atol=0)
    assert (new.spec.scaling, new.spec.inputs) == (old.spec.scaling, old.spec.inputs)
    assert (new.spec.architecture.action_steps, new.spec.architecture.max_delay) == (1, 3)
    assert new.config.origin.data == old.config.origin.data  # It holds out the same demos.

    card = (run / "model/README.md").read_text()
    assert old.config.identity(None, False)["model_id"] in card and old.config.weights_hash in card
    assert str(tmp_path.parent) not in card + (run / "model/config.json").read_text()
    assert wamkit.Policy.from_pretrained(run / "model").act(**observe(new.spec)).shape[0] == 32
    assert "takes one action step already" in distill(model=run / "model", run="again", status=1)
    assert f"distils {teacher}; give that" in distill(model=shutil.copytree(teacher, tmp_path / "copy"), status=1)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_it_resumes_to_the_same_bits_when_the_teacher_is_gone(precision, teacher, small_shards, tmp_path, monkeypatch):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    words = [*SHORT, f"data.shards={small_shards}", f"train.precision={precision}", "train.micro_batch=2"]
    settings = wamkit.load_settings("distill-tiny", [*words, "train.objective_args={teacher_steps: 2}"])
    wamkit.distill(copy, settings.replace({"run.dir": tmp_path / "whole"}))

    # A Slurm job is `wam train` with these settings.
    resumed = student_settings(str(copy), settings.replace({"run.dir": tmp_path / "resumed"}))
    with monkeypatch.context() as patch, pytest.raises(wamkit.Interrupted):
        patch.setattr(loop._Trainer, "_wants_stop", lambda trainer, _: trainer.progress.step == 1)
        wamkit.train(resumed)
    shutil.rmtree(copy)
    wamkit.train(resumed)
    assert_same_bits(tmp_path / "resumed", tmp_path / "whole")


def test_it_keeps_out_what_the_teacher_never_had_actions_of_unless_told_otherwise(tmp_path):
    model = str(make_model(tmp_path, overrides=["data.held_out=a", "data.video_only=b", "run.seed=4"]))
    data = student_settings(model, wamkit.load_settings("distill")).data
    assert (data.held_out, data.video_only, data.split_seed, data.validation_share) == (("a", "b"), (), 4, 0.1)
    assert student_settings(model, wamkit.load_settings("distill", "data.held_out=c")).data.held_out == ("c", "b")


def test_a_few_shot_teacher_must_say_which_demos_it_saw(tmp_path):
    model = make_model(tmp_path, overrides=["data.demos_per_task=5", "run.seed=4", "data.weights={k: 5}"])
    data = student_settings(str(model), wamkit.load_settings("distill")).data
    assert (data.split_seed, data.weights) == (4, {"k": 5})
    config = json.loads((model / "config.json").read_text())
    del config["origin"]["recipe"]["data.split_seed"]
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"or data\.split_seed=4 if"):
        student_settings(str(model), wamkit.load_settings("distill"))
    assert student_settings(str(model), wamkit.load_settings("distill", "data.split_seed=0")).data.split_seed == 0


def test_it_is_planned_and_queued(distill, teacher, small_shards, tmp_path, capsys):
    (tmp_path / "cluster.yaml").write_text(f"gpus: 2\njobs_dir: {tmp_path}/jobs\n")
    script = distill(f"--cluster={tmp_path}/cluster.yaml", "--dry-run", "launch.device=auto")
    assert "wam train --config=" in script and f"wam export --out={tmp_path}/run/model" in script
    assert main(["plan", f"--distill={teacher}", f"data.shards={small_shards}", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["parameters"] == read_model(teacher).config.parameters
    assert plan["memory_gb"]["teacher"] == pytest.approx(4e-9 * plan["trained_parameters"], rel=0.01)
    (tmp_path / "full.yaml").write_text("extends: [libero, distill]")
    assert main(["plan", f"--config={tmp_path}/full.yaml", "--gpu-gb=40"]) == 0
    assert "This fits 40 GB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("parallel.zero=3", "whole weights on each rank"),
        ("parallel.tensor=2", "whole weights on each rank"),
        ("train.precision=fp8", "use bf16"),
        ("model.max_delay=8", "needs model.max_delay=3; leave that setting out"),
        ("data.statistics=training", "needs data.statistics="),
        ("train.objective_args={decay: 1}", "decay cannot be 1"),
        ("run.dir=null", "give run.dir=URL"),
        ("data.shards=null", "give data.shards=URL"),
    ],
)
def test_settings_that_cannot_work_are_refused(word, message, distill, tmp_path):
    assert message in distill(word, status=1)
    assert not (tmp_path / "run").exists()


def test_a_teacher_or_shards_that_cannot_work_are_refused(distill, teacher, small_shards, tmp_path):
    for name, options, message in [
        ("explicit", {"paradigm": "explicit"}, "takes 2 video passes"),
        ("zeros", {"future": "zeros"}, "an ablation"),
    ]:
        assert message in distill(model=make_model(tmp_path / name, make_spec(**options)), status=1)
    add_robot(tmp_path / "other", "arm", 1)
    assert "in text_len (8, not 12)" in distill(f"data.shards={tmp_path}/other", status=1)
    one = read_model(teacher).spec
    robots = [RobotSpec(name=name, inputs=one.inputs, scaling=one.scaling) for name in ("left", "right")]
    several = make_model(tmp_path / "several", ModelSpec.of_robots(one.architecture, robots))
    assert "is a model of left, right, and the shards are of one robot" in distill(model=several, status=1)
    by_hand = {"model.init": teacher, "data.shards": small_shards, "run.dir": tmp_path / "run"}
    with pytest.raises(UserError, match="`wam distill` sets that by itself"):
        wamkit.train(wamkit.load_settings("distill-tiny", by_hand))
    del by_hand["model.init"]
    with pytest.raises(UserError, match="needs a teacher"):
        wamkit.train(wamkit.load_settings("distill-tiny", by_hand))


def test_changing_one_argument_of_the_objective_keeps_the_presets_others():
    def arguments(*words):
        return wamkit.load_settings("distill-tiny", words).train.objective_args

    assert arguments("train.objective_args={decay: 0.5}") == {"decay": 0.5, "anchor_weight": 10}
    assert arguments("train.objective_args={}") == {}
    assert arguments("train.objective=my:Loss", "train.objective_args={weight: 2}") == {"weight": 2}
