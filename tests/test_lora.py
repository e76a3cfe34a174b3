"""LoRA on the video expert: training, resuming and merging."""

import shutil

import pytest
import torch
from made_models import make_model
from ranks import assert_agree, distance, job, launch, tensors_of

from wamkit.checkpoints import store
from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.tensors import TensorFiles, write_tensors
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import load_weights
from wamkit.pipeline.training.metrics import read_metrics
from wamkit.pipeline.training.resume import plan_session

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_run):
    folder = tmp_path_factory.mktemp("lora")
    make_model(folder, plan_session(load_settings("tiny", [*small_run, f"run.dir={folder}/x"])).run.spec)
    full = [*small_run, f"model.init={folder}/model", "train.steps=10", "train.micro_batch=2", "validation.windows=2"]
    lora = [*full, "model.lora_rank=3", "model.lora_alpha=12"]
    small = ["parallel.offload=true", "train.activation_checkpointing=true"]
    launch(
        2,
        [
            job(folder / "full", *full, stop_after=1),
            job(folder / "plain", *lora),
            job(folder / "resumed", *lora, "parallel.zero=3", *small, stop_after=4),
            job(folder / "resumed", *lora, "parallel.zero=2", "train.activation_checkpointing=true"),
            job(folder / "bf16", *lora, *small, "train.precision=bf16"),
        ],
    )
    return folder, lora


def test_it_starts_at_the_base_and_learns(runs):
    full, lora = (read_metrics(str(runs[0] / name)) for name in ("full", "plain"))
    assert lora[0]["loss"] == pytest.approx(full[0]["loss"], rel=1e-6)
    trained = tensors_of(runs[0] / "plain")
    assert all(".lora_" in name for name in trained if name.startswith("mixtures.video."))
    assert all(tensor.any() for name, tensor in trained.items() if ".lora_B." in name)


def test_it_resumes_in_another_layout(runs):
    assert store.committed_steps(str(runs[0] / "resumed")) == [4, 10]
    assert_agree(runs[0] / "resumed", runs[0] / "plain")


def test_it_trains_in_bf16_with_offload(runs):
    assert 0 < distance(tensors_of(runs[0] / "bf16"), tensors_of(runs[0] / "plain")) < 0.02


def test_the_merged_model_is_the_one_that_peft_ran(runs, tmp_path):
    folder, words = runs
    export_model(str(folder / "plain"), str(tmp_path / "merged"))
    exported, run = read_model(tmp_path / "merged"), store.read_run(str(folder / "plain"))
    merged = load_weights(WorldActionModel.on_meta(run.spec), exported.tensors(), CPU, torch.float32, "merged")
    apart = dict(run.adapter.base(str(folder / "plain"))) | tensors_of(folder / "plain")
    adapted = load_weights(model_to_train(run.spec, load_settings("tiny", words)), apart, CPU, torch.float32, "apart")
    loss, inputs = FlowLoss(run.spec.architecture), synthetic_batch(run.spec, 4)
    torch.testing.assert_close(loss(merged, *inputs), loss(adapted, *inputs), rtol=1e-5, atol=0)

    base, tensors = read_model(folder / "model").tensors(), exported.tensors()
    changed = {name for name in base if name.startswith("mixtures.video.") and not tensors[name].equal(base[name])}
    assert changed == run.adapter.factors.keys()
    assert len(changed) == 2 * 10
    torch.testing.assert_close(dict(read_model(folder / "plain").tensors()), dict(tensors), rtol=0, atol=0)


def test_an_adapter_on_another_base_is_refused(runs, tmp_path):
    run = shutil.copytree(runs[0] / "plain", tmp_path / "run")
    file = str(run / "base" / "base-00000.safetensors")
    write_tensors(file, {name: tensor + 1 for name, tensor in TensorFiles([file]).items()})
    with pytest.raises(UserError, match="not the model that this run was trained on"):
        export_model(str(run), str(tmp_path / "model"))
    assert not (tmp_path / "model" / "config.json").exists()
