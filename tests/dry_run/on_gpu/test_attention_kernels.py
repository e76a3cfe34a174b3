"""Each attention back end launches the kernels that it names, also once a block has been traced for the compiler."""

import null_cuda
import pytest
import torch
from torch.nn import functional as F

from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.bench.shapes import random_training_model
from wamkit.pipeline.bench.step import synthetic_loss
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.runtime.plan import assumed_inputs


def trainee(*words):
    settings = load_settings("libero", ["model.layers=2", "train.compile=false", *words])
    spec = ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings))
    return random_training_model(settings, spec, torch.device("cuda", 0)), spec


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("backend", "kernels"), [("flash", "flash"), ("cudnn", "cudnn"), ("auto", "cudnn")])
def test_forward_and_backward_use_those_kernels_alone(backend, kernels, compiled, tmp_path):
    model, spec = trainee(f"train.attention={backend}")
    if compiled:
        torch._dynamo.reset()
        compile_blocks(model, backend="aot_eager", fullgraph=True)
    with null_cuda.logged(tmp_path / "launches") as log:
        synthetic_loss(model, spec, 2)().backward()
    names = " ".join(name for _, name in log)
    assert ("cudnn_attention_backward" in names) == (kernels == "cudnn")
    assert ("flash_fwd" in names) == ("flash_bwd" in names) == (kernels == "flash")
    assert "fmha" not in names and "softmax" not in names.replace("softmax_d", "")


def test_a_chosen_back_end_leaves_other_threads_their_kernels(monkeypatch):
    model, spec = trainee("train.attention=cudnn")
    real, allowed = F.scaled_dot_product_attention, []

    def attention(*tensors):
        allowed.append(torch.backends.cuda.math_sdp_enabled())
        return real(*tensors)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    synthetic_loss(model, spec, 2)()
    assert allowed and all(allowed)


def test_a_back_end_that_cannot_take_the_heads_is_refused():
    with pytest.raises(UserError, match="attention=flash does not run on Stand-in H100 with heads of size 384"):
        trainee("train.attention=flash", "model.head_dim=384", "model.heads=8")
