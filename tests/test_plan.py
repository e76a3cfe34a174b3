"""`wam plan`. Its memory is compared with a real run's in test_full_width.py."""

import json

import pytest
import torch
from torch._subclasses import FakeTensorMode

from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec
from wamkit.launchers.cli import main
from wamkit.pipeline.estimate import assumed_inputs, estimate
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.synthetic import synthetic_batch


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


def test_steps_and_the_size_of_shards_come_from_the_data(small_shards, capsys):
    words = [f"data.shards={small_shards}", "data.validation_share=0", "train.epochs=2"]
    plan = estimate(load_settings("tiny", words), 1)
    assert plan["steps"] == 16  # 2 × 243 windows, 32 at a time
    stored = sum(file.stat().st_size for file in small_shards.rglob("*") if file.is_file())
    assert plan["storage_gb"]["shards"] * 1e9 == pytest.approx(stored, rel=0.2)
    assert main(["plan", *words]) == 0
    assert "This fits 80 GB." in capsys.readouterr().out


def test_planned_activations_are_those_that_uncompiled_blocks_keep():
    def planned_and_kept(layers):
        settings = load_settings("libero", [f"model.layers={layers}", "train.compile=false"])
        spec = ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))
        inputs, loss, storages = synthetic_batch(spec, 16), FlowLoss(spec.architecture), {}
        with FakeTensorMode(allow_non_fake_inputs=True):
            with torch.device("cpu"):
                model = WorldActionModel(spec.architecture, 4096, 7, 8, (14, 28))
            for module in model.modules():
                module._parameters = {n: torch.nn.Parameter(p.bfloat16()) for n, p in module._parameters.items()}

            def keep(tensor):
                storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
                return tensor

            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                losses = loss(model, *inputs)
        assert losses.total.requires_grad
        weights = sum(parameter.nbytes for parameter in model.parameters())
        return torch.tensor(
            [estimate(settings, 8)["memory_gb"]["activations"], (sum(storages.values()) - weights) / 1e9]
        )

    planned, kept = (planned_and_kept(2) - planned_and_kept(1)).tolist()
    print(f"one more layer: planned {planned:.2f} GB, kept {kept:.2f} GB")
    assert planned == pytest.approx(kept, rel=0.2)
