"""The fused layers against the plain blocks: in Triton's interpreter, and with `make gpu-check` on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# Full-width layers, so that the kernels are cut up as they are for the real model.
REAL = {"heads": 24, "head_dim": 128, "width": 3072, "ffn": 2048, "action_width": 1024, "action_ffn": 4096, "layers": 2}


@pytest.fixture(scope="module")
def interpreted():
    script = Path(__file__).with_name("fused_cases.py")
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return json.loads(subprocess.run([sys.executable, script], env=environment, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize("case", ["simple", "latent", "explicit", "few rows", "prefixes"])
def test_fused_layers_give_the_plain_actions(case, interpreted):
    assert interpreted[case]["fused"] < 1e-5
    assert interpreted[case]["kind"] == ("FewRowLayers" if case in ("few rows", "prefixes") else "FusedLayers")


def test_fused_layers_read_fp8_weights(interpreted):
    assert 1e-3 < interpreted["fp8"]["fused"] < 0.05  # the bound of tests/test_acting.py


def test_a_kernel_that_did_nothing_would_show(interpreted):
    assert interpreted["broken"]["fused"] > 1e-2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("case", "fp8"), [("explicit", False), ("simple", False), ("prefixes", False), ("real", False), ("real", True)]
)
def test_on_a_gpu_they_are_as_near_float32_as_the_plain_blocks(case, fp8):
    from fused_cases import CASES, error

    if fp8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    errors = error(*CASES.get(case, (REAL, 2)), "cuda", dtype=torch.bfloat16, fp8=fp8)
    assert errors["fused"] <= 1.5 * errors["plain"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("kind", "tokens", "keys"), [("FewRowLayers", 32, 294), ("FusedLayers", 196, 129)])
def test_on_a_gpu_attention_misses_no_key(kind, tokens, keys):
    """A whole model hardly shows the loss of one key, which here would move the result by about 5%."""
    from wamkit.pipeline.model.attention import KeysValues, attend
    from wamkit.pipeline.model.fused import attention, layers

    torch.manual_seed(0)
    own = torch.randn(2, tokens, 3, 24, 128, device="cuda").bfloat16()
    other = KeysValues(*torch.randn(2, 2, keys, 24, 128, device="cuda").bfloat16())
    projection = attention.Projection(own, None, [own], None)
    got = attention.attend_fused(projection, other, tokens, getattr(layers, kind).attention_tiling)
    q, k, v = own.float().unbind(2)
    want = attend(q, KeysValues(*(tensor.float() for tensor in other)).prepend_to(KeysValues(k, v), 1))
    assert (got.view_as(want) - want).norm() < 0.01 * want.norm()
