"""Prints how far policies on fused layers are from the plain ones. Triton's interpreter must be on before it starts."""

import json
import sys
from unittest.mock import patch

import numpy as np
import torch
from made_models import make_spec, observe, policy_of

from wamkit.pipeline import Observation
from wamkit.pipeline.model.fused import layers

# Neither three heads nor these numbers of tokens fill the kernels' blocks.
ODD = dict(layers=2, heads=3, head_dim=32, width=48, ffn=80, action_width=32, action_ffn=48, action_steps=1)  # noqa: C408
TILED = ODD | {"head_dim": 128, "action_width": 128, "action_ffn": 256}
CASES = {
    "simple": (ODD | {"cameras": "abc", "inputs": {"text_len": 70, "horizon": 72}}, 1),
    "latent": (ODD | {"paradigm": "latent"}, 2),
    "explicit": (ODD | {"paradigm": "explicit", "action_steps": 2}, 1),
    "few rows": (TILED | {"inputs": {"horizon": 24}}, 2),
    "prefixes": (TILED | {"inputs": {"horizon": 8}, "max_delay": 5}, 2),
}


def with_varied_norms(policy):
    """Norms start at a weight of 1 and a bias of 0, where a kernel that took the wrong one would not show."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in policy.model.named_parameters():
        if ".norm" in name:
            weight.data += 0.3 * torch.randn(weight.shape, generator=generator).to(weight)
    return policy


def error(architecture, batch, device="cpu", change=lambda model: None, **options):
    """Of the actions, against how far the model moved them; and the kind of layers that the action expert got."""
    spec = make_spec(**architecture)
    scenes = [Observation(**observe(spec, seed)) for seed in range(batch)]
    if delay := spec.architecture.max_delay:  # The scenes get different delays.
        prefix = np.linspace(-1, 3, 7 * delay).reshape(delay, 7)
        scenes = [scene._replace(prev_chunk_left_over=prefix, inference_delay=delay >> scene.seed) for scene in scenes]
    want = with_varied_norms(policy_of(spec)).act_batch(scenes)
    policy = with_varied_norms(policy_of(spec, device, compile=False, **options))
    noise = 1 + 2 * np.stack([policy.noise(scene.seed)[1] for scene in scenes])
    for scene, start, chunk in zip(scenes, noise, want, strict=True):
        kept = scene.inference_delay or 0
        start[:kept] = chunk[:kept]

    def distance():
        return float(np.linalg.norm(policy.act_batch(scenes) - want) / np.linalg.norm(want - noise))

    plain = distance()
    change(policy.model)
    policy.executor.sampler.use_fused_layers(batch, video=True, action=True)
    return {"plain": plain, "fused": distance(), "kind": type(policy.model.action.fused_layers[batch]).__name__}


def store_in_fp8(model):
    """As torchao would, which takes only bf16. The interpreter cannot multiply that."""
    for name, weight in model.named_parameters():
        if ".blocks." in name and weight.ndim == 2:
            weight.scale = weight.abs().amax(1, keepdim=True) / 448
            weight.qdata = (weight / weight.scale).to(torch.float8_e4m3fn)
            weight.fill_(torch.nan)  # The kernels must not read it.


def scaled_mm(a, b, a_scales, b_scales, bias, **_):
    """PyTorch 2.11 has no scale for each row on a CPU."""
    return (a.float() * a_scales) @ (b.float() * b_scales) + bias


def broken_error():
    with patch.object(layers, "norm_heads"):
        return error(CASES["latent"][0], 1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    errors = {name: error(*case) for name, case in CASES.items()}
    with patch.object(torch, "_scaled_mm", scaled_mm):
        errors["fp8"] = error(CASES["few rows"][0], 1, change=store_in_fp8)
    json.dump(errors | {"broken": broken_error()}, sys.stdout)
