"""bf16 on a CPU without bf16 units."""

import pytest
import torch
from torch.nn import functional as F

from wamkit.pipeline.model import linear
from wamkit.pipeline.model.attention import KeysValues, attend


@pytest.fixture(autouse=True)
def no_units(monkeypatch):
    monkeypatch.setattr(linear, "CPU_MULTIPLIES_BF16", False)
    monkeypatch.setattr(linear, "SLICE", 1)
    torch.manual_seed(0)


def assert_rounded_once(got, exact):
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.double(), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(("outputs", "bias"), [(7, True), (256, True), (600, True), (600, False)])
def test_a_product_and_its_gradients_are_exact_but_for_one_rounding(outputs, bias):
    layer = linear.Linear(40, outputs, bias, dtype=torch.bfloat16)
    inputs = [torch.randn(2, 3, 5, 40).bfloat16().requires_grad_(), *layer.parameters()]
    wide, gradient = [x.detach().double().requires_grad_() for x in inputs], torch.randn(2, 3, 5, outputs).bfloat16()
    got, exact = layer(inputs[0]), F.linear(*wide)
    assert_rounded_once(got, exact)
    gradients = torch.autograd.grad(got, inputs, gradient), torch.autograd.grad(exact, wide, gradient.double())
    for pair in zip(*gradients, strict=True):
        assert_rounded_once(*pair)


def test_a_frozen_layer_passes_gradients_on_and_keeps_no_wide_copy():
    layer = linear.Linear(40, 600, dtype=torch.bfloat16).requires_grad_(False)
    x, kept = torch.randn(32, 40).bfloat16().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.dtype) or tensor, lambda t: t):
        result = layer(x)
    assert type(result.grad_fn.next_functions[0][0]).__name__ == "WidenedBackward"
    assert kept == [torch.bfloat16] * 2
    result.sum().backward()
    assert layer.weight.grad is None
    assert_rounded_once(x.grad, layer.weight.double().sum(0).expand(32, -1))


def test_attention_is_exact_but_for_one_rounding():
    q, k, v = torch.randn(3, 2, 20, 4, 8).bfloat16()
    assert_rounded_once(attend(q, KeysValues(k, v)), attend(q.double(), KeysValues(k.double(), v.double())))
