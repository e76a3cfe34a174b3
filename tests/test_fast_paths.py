"""Each fast path against the plain one. `make gpu-check` runs those that need a GPU."""

import copy

import pytest
import torch
from made_models import make_spec, random_weights
from ranks import assert_agree, job, launch, tensors_of
from ranks import distance as tensors_distance
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from wamkit.pipeline.model import attention
from wamkit.pipeline.model.attention_backends import use_attention
from wamkit.pipeline.model.batch import to_device
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import load_weights

SPEC = make_spec(layers=3, head_dim=128, width=256, ffn=512, action_width=128, action_ffn=256)
CPU, GPU = torch.device("cpu"), torch.device("cuda")


def gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")(test))


def model_on(device, dtype=torch.float32):
    return load_weights(WorldActionModel.on_meta(SPEC), random_weights(SPEC), device, dtype, "random")


def inputs_on(device, **options):
    return [to_device(part, device) for part in synthetic_batch(SPEC, 4, **options)]


def train_and_act(model, batch, noise):
    model.zero_grad()
    losses = FlowLoss(SPEC.architecture)(model, batch, noise)
    losses["total"].mean().backward()
    gradients = torch.cat([parameter.grad.flatten().float() for parameter in model.parameters()])
    actions = sample(model, batch.latents[:, :, :1], batch.conditions, noise.video, noise.action[:, 0]).actions
    return {"gradients": gradients, "actions": actions}


def distances(got, want):
    return {name: float((got[name].cpu() - want[name]).norm() / want[name].norm()) for name in want}


@pytest.fixture(scope="module")
def plain():
    with sdpa_kernel(SDPBackend.MATH):
        return train_and_act(model_on(CPU), *inputs_on(CPU, tokens=9))


def test_blocks_compile_whole_once_for_all_layers_and_instructions(plain):
    torch._dynamo.reset()
    model, counter = model_on(CPU), CompileCounterWithBackend("eager")
    compile_blocks(model, backend=counter, fullgraph=True)
    assert max(distances(train_and_act(model, *inputs_on(CPU, tokens=9)), plain).values()) < 2e-5
    # For training and for acting: each expert's block and reader, and the last video layer.
    assert counter.frame_count == 10
    train_and_act(model, *inputs_on(CPU, tokens=2, seed=1))
    assert counter.frame_count == 10


def test_model_and_loss_are_one_graph_forward_and_backward_for_all_batches():
    torch._dynamo.reset()
    spec, counter = make_spec(), CompileCounterWithBackend("aot_eager")
    model = load_weights(WorldActionModel.on_meta(spec), random_weights(spec), CPU, torch.float32, "random")
    loss = FlowLoss(spec.architecture)
    whole = torch.compile(lambda *inputs: loss(model, *inputs)["total"].mean(), backend=counter, fullgraph=True)
    for seed, tokens in enumerate([11, 2, 16]):
        batch, noise = synthetic_batch(spec, 4, seed, tokens, draws=2)
        batch.has_actions[seed] = batch.conditions.has_state[seed] = False
        torch._dynamo.mark_dynamic(batch.conditions.text, 0)
        got, want = (
            torch.autograd.grad(value, list(model.parameters()))
            for value in (whole(batch, noise), loss(model, batch, noise)["total"].mean())
        )
        torch.testing.assert_close(got, want)
    assert counter.frame_count == 1


def test_nothing_reads_a_tensors_value_on_the_host():
    """Fake tensors have no values, so anything that would wait for a GPU fails on them."""
    model, inputs, loss = model_on(CPU), inputs_on(CPU), FlowLoss(SPEC.architecture)
    with FakeTensorMode(allow_non_fake_inputs=True):
        batch, noise = inputs
        assert loss(model, batch, noise)["total"].shape == (4,)
        assert sample(
            model, batch.latents[:, :, :1], batch.conditions, noise.video, noise.action[:, 0]
        ).actions.shape == (4, 32, 7)


def test_attention_is_never_given_a_mask_and_the_video_expert_runs_once(monkeypatch):
    calls, real = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", lambda q, k, v: calls.append(1) or real(q, k, v))
    model, (batch, noise), passes = model_on(CPU), inputs_on(CPU), []
    model.video.register_forward_hook(lambda *_: passes.append(1))
    sample(model, batch.latents[:, :, :1], batch.conditions, noise.video, noise.action[:, 0])
    # The last video layer gives only keys and values.
    assert (len(passes), len(calls)) == (1, 2 * 3 + SPEC.architecture.action_steps * 3 * 2)


@gpu
def test_float32_on_a_gpu_equals_the_plain_path(plain):
    assert max(distances(train_and_act(model_on(GPU), *inputs_on(GPU, tokens=9)), plain).values()) < 2e-5


@gpu
@pytest.mark.parametrize("path", ["cudnn", "flash", "flash-attn", "compiled"])
def test_a_bf16_fast_path_is_as_near_float32_as_plain_bf16(plain, path):
    if path == "flash-attn":
        pytest.importorskip("flash_attn_2_cuda", exc_type=ImportError)
    model, inputs = model_on(GPU, torch.bfloat16), inputs_on(GPU, tokens=9)
    with sdpa_kernel(SDPBackend.MATH):
        allowed = distances(train_and_act(copy.deepcopy(model), *inputs), plain)
    if path == "compiled":
        torch._dynamo.reset()
        compile_blocks(model, fullgraph=True)
    else:
        use_attention(model, "attention", path, GPU)
    found = distances(train_and_act(model, *inputs), plain)
    assert all(found[name] <= 1.5 * allowed[name] for name in found), (found, allowed)


@gpu
def test_the_model_and_loss_never_wait_for_the_gpu():
    model, inputs = model_on(GPU, torch.bfloat16), inputs_on(GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = train_and_act(model, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results.values())


@gpu
def test_training_on_a_gpu_agrees_with_the_cpu(tmp_path, small_run):
    words = [*small_run, "train.steps=10", "model.head_dim=32", "model.ffn=48", "model.action_width=16"]
    words += ["model.action_ffn=24"]
    launch(1, [job(tmp_path / "cpu", *words)])
    on_gpu = [*words, "launch.device=cuda", "data.workers=1"]
    compiled = ["train.precision=bf16", "train.compile=true"]
    jobs = [job(tmp_path / "gpu", *on_gpu), job(tmp_path / "bf16", *on_gpu, *compiled, "parallel.zero=2")]
    launch(1, jobs)
    assert_agree(tmp_path / "gpu", tmp_path / "cpu")
    assert tensors_distance(tensors_of(tmp_path / "bf16"), tensors_of(tmp_path / "cpu")) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager_decomp_partition", "inductor"])
def test_compiled_blocks_agree_with_plain_ones_under_deepspeed(tmp_path, small_run, backend):
    words = [*small_run, "train.steps=10", "train.micro_batch=2", "train.action_draws=2"]
    layouts = {
        "zero-2": ["parallel.zero=2"],
        "tensor-2": ["parallel.tensor=2"],
        "zero-3": ["parallel.zero=3", "train.activation_checkpointing=true"],
    }
    compiled = [
        job(tmp_path / name, *words, "train.compile=true", *layout, backend=backend) for name, layout in layouts.items()
    ]
    launch(2, [job(tmp_path / "plain", *words), *compiled])
    for name in layouts:
        assert_agree(tmp_path / name, tmp_path / "plain")
