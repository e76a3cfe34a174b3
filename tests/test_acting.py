"""The policy's fast path against the plain sampler. `make gpu-check` runs the tests that need a GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from made_models import KINDS, lively_weights, make_model, make_spec, observe, policy_of
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from wan_folders import TEXT_DIM, make_wan_encoders

from wamkit.checkpoints.folder import read_model
from wamkit.configs.errors import UserError
from wamkit.data_prep.encoders import identify_encoders
from wamkit.launchers.cli import main
from wamkit.launchers.workflows.model_source import ModelSource, given_options
from wamkit.pipeline import Observation, Policy
from wamkit.pipeline.inference import instructions
from wamkit.pipeline.inference.fast_paths import SECOND_STREAM
from wamkit.pipeline.inference.graphs import ChunkGraphs
from wamkit.pipeline.model.batch import Conditions, pack_text
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.model.streams import NO_SIDE_STREAM, CudaSideStream

SPEC = make_spec()
WIDE = make_spec(layers=3, head_dim=128, width=256, ffn=512, action_width=128, action_ffn=256, action_steps=10)
SCENES = [Observation(**observe(SPEC, seed)) for seed in range(7)]


def gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")(test))


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def error(policy, want):
    """Of the first scenes' actions, against how far the model moved them: random weights leave much of the noise."""
    scenes = SCENES[: len(want)]
    noise = 1 + 2 * np.stack([policy.noise(scene.seed)[1] for scene in scenes])
    return float(distance(policy.act_batch(scenes) - noise, want - noise))


class Tape:
    """A CUDA graph's rules on a CPU: a replay repeats the operators on the same memory, and runs none of our code."""

    def __init__(self):
        self.captures, self.side_stream = 0, NO_SIDE_STREAM

    def capture(self, work):
        self.captures += 1
        result, operators = work(), make_fx(lambda: work())()
        return lambda: result.copy_(operators())

    def milliseconds(self, replay):
        return 1


def taped(policy, offered=()):
    policy.executor.graphs = ChunkGraphs(policy.executor.sampler, tape := Tape(), offered)
    return tape


@pytest.fixture(autouse=True)
def own_compile_cache(monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "compiled"))


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    folder = str(make_wan_encoders(tmp_path_factory.mktemp("wan")))
    inputs = {"encoders": identify_encoders(folder)[0], "text_dim": TEXT_DIM}
    return make_spec(inputs=inputs, paradigm="explicit"), folder  # which has both kinds of video pass


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_kept_between_calls_changes_no_action(kind):
    spec = make_spec(layers=2, **KINDS[kind])
    policy, scenes = policy_of(spec), [Observation(**observe(spec, seed)) for seed in range(3)]
    scenes[1] = scenes[1]._replace(instruction="so long that it leaves no padding " * 3)
    images, states, texts, seeds, *_ = zip(*map(policy.prepare, scenes), strict=True)
    text = pack_text(policy.text.embed(texts), range(3), spec.inputs.text_len)
    conditions = Conditions(*text, torch.stack(states), torch.full((3,), kind != "no state"), torch.zeros(3).long())
    noise = map(torch.stack, zip(*map(policy.noise, seeds), strict=True))
    plain = sample(policy.model, policy.video.encode(torch.stack(images)[:, :, None]), conditions, *noise)
    want = 1 + 2 * plain.actions.numpy()
    for _ in range(2):
        np.testing.assert_allclose(policy.act_batch(scenes), want, atol=1e-5)
    np.testing.assert_allclose(policy.imagine(*scenes[0])[0], want[0], atol=1e-5)
    taped(policy)
    np.testing.assert_allclose([policy.act(*scene) for scene in scenes], want, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_second_stream_changes_no_action(kind, monkeypatch):
    """The dry run checks the order of the streams, and has no values."""
    spec = make_spec(layers=3, **KINDS[kind])
    policy, scene = policy_of(spec), Observation(**observe(spec, 0))
    want, tape = policy.act(*scene), taped(policy, [SECOND_STREAM])
    for name in ("Stream", "current_stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    torch.cuda.stream.return_value = nullcontext()
    tape.side_stream = CudaSideStream()
    if kind != "simple":  # Tracing each trial takes seconds, and another test replays every kind.
        tape.capture = lambda work: work
    assert np.array_equal(policy.act(*scene), want)
    assert policy.executor.graphs.sizes[1].fast_paths == [SECOND_STREAM]


def test_a_known_instruction_leaves_only_the_state_to_be_read():
    policy, calls = policy_of(SPEC), []
    policy.act(*SCENES[0])
    for expert in (policy.model.video, policy.model.action):
        expert.readers[0].kv.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
        expert.time_projection.register_forward_pre_hook(lambda *_: calls.append("time"))
    policy.model.video.head.register_forward_pre_hook(lambda *_: calls.append("video head"))
    policy.act(*SCENES[1]._replace(instruction=SCENES[0].instruction))
    assert calls == [1, 1]


def test_only_the_first_video_pass_runs_the_current_frame():
    policy, tokens = policy_of(make_spec(paradigm="explicit", action_steps=3)), []
    policy.model.video.blocks[0].register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape[1:3].numel()))
    policy.act(*SCENES[0])
    assert tokens == [6, 4, 4]


def test_the_cache_is_bounded_in_bytes_and_drops_the_longest_unused(monkeypatch):
    monkeypatch.setattr(instructions, "CACHED_BYTES", 3)
    read = []
    cache = instructions.InstructionCache(None, SPEC.inputs, lambda text: torch.zeros(len(text), dtype=torch.uint8))
    cache.embedding = lambda text: read.append(text) or text
    for text in ["a", "bb", "a", "c", "a", "bb", "dddd", "dddd", "bb"]:
        assert len(cache.text_kv(text)) == len(text) and cache._text_kvs.currsize <= 3
    # What is larger than the whole cache is computed each time, and pushes nothing out.
    assert read == ["a", "bb", "c", "bb", "dddd", "dddd"]
    # An entry holds no more memory than it is charged for.
    entry = policy_of(SPEC).executor.sampler.text_kv(torch.ones(3, 64))
    assert entry.untyped_storage().nbytes() == entry.nbytes == 2 * 2 * (3 + 1) * 64 * 4


def test_after_warming_up_no_batch_size_or_instruction_captures_or_mixes_robots_up():
    policy = policy_of(SPEC)
    want, tape = policy.act_batch(SCENES), taped(policy)
    policy.act(*SCENES[0])
    policy.warm_up(5)
    assert sorted(policy.executor.graphs.sizes) == [1, 2, 4, 5]
    for tensor in (policy.executor.graphs.sizes[4].context, policy.executor.graphs.sizes[4].inputs.state):
        tensor.data.fill_(torch.nan)  # as a request that failed might leave them
    parts = [slice(0, 3), slice(0, 7), slice(5, 7), slice(3, 4), slice(2, 5)] * 3
    with ThreadPoolExecutor(4) as pool:
        for part, got in zip(parts, pool.map(lambda part: policy.act_batch(SCENES[part]), parts), strict=True):
            np.testing.assert_allclose(got, want[part], atol=1e-5)
    assert tape.captures == 4
    with pytest.raises(UserError, match="whole number from 1"):
        policy.warm_up(0)


def test_compiled_blocks_need_no_more_compiling_after_warming_up():
    torch._dynamo.reset()
    spec = make_spec(paradigm="explicit")
    want, policy, counter = policy_of(spec).act_batch(SCENES), policy_of(spec), CompileCounter()
    compile_blocks(policy.model, backend=counter, fullgraph=True)
    taped(policy).capture = lambda work: (work(), work)[1]
    # Another thread starts with PyTorch's own limit, which is below the nine variants of a block.
    with ThreadPoolExecutor(1) as other:
        other.submit(policy.warm_up, 3).result()
    compiled = counter.frame_count
    np.testing.assert_allclose(policy.act_batch(SCENES), want, atol=1e-5)
    assert counter.frame_count == compiled > 0


def test_the_chunk_traces_whole_from_pixels_and_once_for_all_instructions(wan):
    torch._dynamo.reset()
    policy, counter = policy_of(wan[0], encoders=wan[1]), CompileCounter()
    want = [policy.act(*scene) for scene in SCENES[:3]]
    tape = taped(policy)
    np.testing.assert_allclose([policy.act(*scene) for scene in SCENES[:3]], want, atol=1e-5)
    tape.capture = lambda work: torch.compile(lambda: work(), backend=counter, fullgraph=True)
    policy.executor.graphs.sizes.clear()
    np.testing.assert_allclose([policy.act(*scene) for scene in SCENES[:3]], want, atol=1e-5)
    assert counter.frame_count == 1


def test_video_steps_replaces_the_stored_number_and_the_models_id(tmp_path):
    stored, other = (
        make_model(tmp_path / str(steps), make_spec(paradigm="explicit", video_steps=steps)) for steps in (None, 1)
    )
    got = Policy.from_pretrained(stored, video_steps=1).act(*SCENES[0])
    assert np.array_equal(got, Policy.from_pretrained(other).act(*SCENES[0]))
    assert not np.array_equal(got, Policy.from_pretrained(stored).act(*SCENES[0]))
    identity = read_model(stored).config.identity
    assert identity(None, False) == identity(None, False, 2) != identity(None, False, 1)
    assert len({identity(precision, False)["model_id"] for precision in ("fp32", "bf16", "fp8")}) == 3
    for steps, message in [(3, "exceeds model.action_steps=2"), (0, "greater than 0")]:
        with pytest.raises(UserError, match=message):
            Policy.from_pretrained(stored, video_steps=steps)


@pytest.mark.parametrize("paradigm", ["simple", "explicit"])
def test_action_steps_replaces_the_stored_number_and_the_models_id(tmp_path, paradigm):
    stored, other = (make_model(tmp_path / str(n), make_spec(paradigm=paradigm, action_steps=n)) for n in (2, 3))
    source = ModelSource(str(stored), given_options({"action_steps": 3}))
    got = source.load().act(*SCENES[0])
    assert np.array_equal(got, Policy.from_pretrained(other).act(*SCENES[0]))
    assert not np.array_equal(got, Policy.from_pretrained(stored).act(*SCENES[0]))
    identity = read_model(stored).config.identity
    assert identity(None, False) == identity(None, False, None, 2) != source.identity()
    assert source.identity() == read_model(other).config.identity(None, False)
    assert source.identity() == identity(None, False, 3 if paradigm == "explicit" else 1, 3)
    # Two video passes are the explicit model's stored number, but no longer what it would take by itself.
    assert Policy.from_pretrained(stored, video_steps=2, action_steps=3).spec.architecture.row.video_steps == 2
    with pytest.raises(UserError, match="greater than 0"):
        Policy.from_pretrained(stored, action_steps=0)


def test_one_graph_serves_every_delay_and_is_tried_with_the_longest():
    spec = make_spec(max_delay=4)
    left_over = np.full((9, 7), 2.5)
    scenes = [scene._replace(prev_chunk_left_over=left_over, inference_delay=scene.seed) for scene in SCENES[:5]]
    want, policy = policy_of(spec).act_batch(scenes), policy_of(spec)
    tape = taped(policy)
    policy.warm_up(1)
    assert policy.executor.graphs.sizes[1].inputs.is_prefix.tolist() == [[k < 4 for k in range(32)]]
    np.testing.assert_allclose(policy.act_batch(scenes), want, atol=1e-5)
    assert tape.captures == 1


def test_fp8_is_refused_on_a_cpu(tmp_path, capsys):
    assert main(["serve", str(make_model(tmp_path)), "--port=0", "--device=cpu", "--precision=fp8"]) != 0
    assert "precision=fp8 needs" in capsys.readouterr().err


def test_fp8_emulated_on_a_cpu_is_near_float32_and_the_same_in_any_batch(monkeypatch):
    api = pytest.importorskip("torchao.quantization.quant_api")
    monkeypatch.setattr(api, "_check_hardware_support", lambda _: None)
    want, policy = policy_of(WIDE).act_batch(SCENES[:2]), policy_of(WIDE, dtype=torch.bfloat16, fp8=True)
    assert policy.model.action.blocks[1].ffn[2].weight.qdata.dtype == torch.float8_e4m3fn
    errors = {"bf16": error(policy_of(WIDE, dtype=torch.bfloat16), want), "fp8": error(policy, want)}
    print("error of the actions against float32:", errors)
    assert errors["bf16"] < errors["fp8"] < 0.05
    blind = policy_of(WIDE)
    for weight in blind.model.video.blocks.parameters():
        weight.detach().mul_(weight.ndim != 2)
    assert error(blind, want) > 0.05, "the bound must be one that a broken video expert would miss"
    assert np.array_equal(policy.act_batch(SCENES[:2])[0], policy.act_batch([SCENES[0], SCENES[5]])[0])
    with pytest.raises(UserError, match="widths that 16 divides, and this model has 40"):
        policy_of(make_spec(ffn=40), dtype=torch.bfloat16, fp8=True)


@gpu
@pytest.mark.parametrize("kind", ["simple", "explicit"])  # Compiling is slow, and `Tape` runs the others
def test_a_cuda_graph_equals_the_eager_chunk(kind):
    torch._dynamo.reset()
    spec = make_spec(layers=2, **KINDS[kind])
    scenes = [Observation(**observe(spec, seed)) for seed in range(7)]
    want, policy = policy_of(spec, "cuda", compile=False).act_batch(scenes), policy_of(spec, "cuda")
    policy.warm_up(4)
    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor(1) as other:
        for part in (slice(0, 1), slice(0, 7), slice(5, 7)):
            assert distance(policy.act_batch(scenes[part]), want[part]) < 2e-5
        assert distance(other.submit(policy.act, *scenes[0]).result(), want[0]) < 2e-5
    assert sorted(policy.executor.graphs.sizes) == [1, 2, 4]
    assert distance(policy.imagine(*scenes[1])[0], want[1]) < 2e-5


@gpu
def test_the_bf16_graph_with_wans_vae_is_as_near_float32_as_plain_bf16(wan):
    torch._dynamo.reset()
    spec, folder = WIDE.model_copy(update={"inputs": wan[0].inputs}), wan[1]
    want = policy_of(spec, encoders=folder).act_batch(SCENES)
    with sdpa_kernel(SDPBackend.MATH):
        plain = policy_of(spec, "cuda", torch.bfloat16, folder, compile=False).act_batch(SCENES)
    policy = policy_of(spec, "cuda", torch.bfloat16, folder)
    policy.warm_up(2)
    assert distance(policy.act_batch(SCENES), want) <= 1.5 * distance(plain, want)


@gpu
def test_fp8_on_a_gpu_is_near_float32(tmp_path):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    torch._dynamo.reset()
    model = make_model(tmp_path, WIDE, weights=lively_weights(WIDE))
    want = Policy.from_pretrained(model, device="cpu").act_batch(SCENES[:2])
    errors = {name: error(Policy.from_pretrained(model, precision=name), want) for name in ("bf16", "fp8")}
    print("error of the actions against float32:", errors)
    assert errors["bf16"] < errors["fp8"] < 0.05
