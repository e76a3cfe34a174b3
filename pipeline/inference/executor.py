"""Runs a policy's chunks on its device: quantized, compiled and as CUDA graphs where that applies."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from threading import Lock

import torch
from torch import Tensor

from wamkit.configs.spec import ModelSpec
from wamkit.configs.train import AttentionBackend
from wamkit.data_prep.encoders.base import TextEncoder, VideoEncoder
from wamkit.data_prep.encoders.tiny import TinyCodec
from wamkit.pipeline.inference.action_sampler import ActionSampler, PolicyInputs
from wamkit.pipeline.inference.fast_paths import FUSED_ACTION, FUSED_VIDEO, SECOND_STREAM
from wamkit.pipeline.inference.fp8 import quantize
from wamkit.pipeline.inference.graphs import ChunkGraphs, GraphRecorder
from wamkit.pipeline.inference.instructions import InstructionCache
from wamkit.pipeline.inference.noise import draw_noise
from wamkit.pipeline.inference.observation import PreparedObservation
from wamkit.pipeline.model.attention_backends import use_attention
from wamkit.pipeline.model.compile import RECOMPILE_LIMIT, compile_blocks
from wamkit.pipeline.model.flow import prefix_mask
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.runtime.compile_cache import compile_cache

log = logging.getLogger(__name__)

# How far a fast path may change any one action value, as in `choose_fast_paths`.
TOLERANCE = 0.1
FP8_TOLERANCE = 0.3


def _fused_paths(model: WorldActionModel, attention: AttentionBackend) -> list[str]:
    """Returns the fused layers that suit `model`. They have attention kernels of their own, so they need `auto`."""
    from wamkit.pipeline.model.fused.layers import can_fuse  # PyTorch's CPU build has no Triton.

    experts = {FUSED_ACTION: model.action, FUSED_VIDEO: model.video}
    return [path for path, expert in experts.items() if attention == "auto" and can_fuse(expert)]


class ChunkExecutor:
    """The part of a `Policy` that works on tensors. It takes the same arguments, and runs one batch at a time.

    Attributes:
        sampler: The computation of a chunk.
        instructions: The cache of encoded instructions.
        graphs: The sampler's CUDA graphs, or None where it runs eagerly.
    """

    def __init__(
        self,
        spec: ModelSpec,
        model: WorldActionModel,
        video: VideoEncoder,
        text: TextEncoder,
        *,
        compile: bool,
        fp8: bool,
        attention: AttentionBackend,
    ) -> None:
        self.device = next(model.parameters()).device
        self._spec = spec
        self._video = video
        self._lock = Lock()
        # The tiny codec works on the host, where no CUDA graph can follow, so it runs ahead of the sampler.
        sampler_video = None if isinstance(video, TinyCodec) else video
        with self._exclusive_inference():
            use_attention(model, "attention", attention, self.device)
            if fp8:
                quantize(model)
            inputs = spec.inputs
            self.sampler = ActionSampler(model, inputs.latent_shape, inputs.horizon, inputs.text_len, sampler_video)
        self._kernels = ["fp8" if fp8 else str(self.sampler.dtype), attention]
        self.instructions = InstructionCache(text, spec.inputs, self.sampler.text_kv)
        self.graphs: ChunkGraphs | None = None
        if compile and self.device.type == "cuda":
            compile_blocks(model)
            if sampler_video:
                video.encode = torch.compile(video.encode, dynamic=False)  # type: ignore[method-assign]
            offered = [*_fused_paths(model, attention), SECOND_STREAM]
            tolerance = FP8_TOLERANCE if fp8 else TOLERANCE
            self.graphs = ChunkGraphs(self.sampler, GraphRecorder(self.device), offered, tolerance)

    @property
    def is_warm(self) -> bool:
        """Whether `run` may be called, which with CUDA graphs needs a `warm_up` first."""
        return self.graphs is None or self.graphs.largest > 0

    def warm_up(self, max_batch: int) -> None:
        """Compiles and captures whatever batches of up to `max_batch` still need."""
        if self.graphs is None or max_batch <= self.graphs.largest:
            return
        inputs = self._spec.inputs
        image = torch.zeros(3, *inputs.image_size, dtype=torch.uint8)
        state = torch.zeros(inputs.state_dim)
        blank = PreparedObservation(image, state, instruction="", seed=0, raw_state=state)
        architecture = self._spec.architecture.model_dump()
        cache_key = [architecture, inputs.latent_shape, inputs.horizon, inputs.text_len, *self._kernels, max_batch]
        # The limit belongs to a thread, and past its default the larger batches would run uncompiled.
        limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
        with (
            self._exclusive_inference(),
            torch._dynamo.config.patch(recompile_limit=limit),
            compile_cache(self.device, "act", *cache_key) as wins,
        ):
            self.sampler.text_kv(torch.zeros(1, inputs.text_dim))
            self.graphs.capture(self.collate([blank]), max_batch, wins)
        for size, graph in sorted(self.graphs.sizes.items()):
            log.info("Batches of %d run with: %s", size, ", ".join(graph.fast_paths) or "the compiled blocks alone")

    def run(self, batch: Sequence[PreparedObservation]) -> Tensor:
        """Returns the normalised actions [B, K, A] of `batch`, on the CPU."""
        with self._exclusive_inference():
            inputs = self.collate(batch)
            text_kvs = [self.instructions.text_kv(observation.instruction) for observation in batch]
            if self.graphs:
                return self.graphs.run(inputs, text_kvs)
            return self.sampler.run(inputs, text_kvs).actions.cpu()

    def imagine(self, observation: PreparedObservation) -> tuple[Tensor, Tensor]:
        """Returns the normalised actions [1, K, A] and the video, uint8 [frames, height, width, 3], on the CPU."""
        with self._exclusive_inference():
            inputs = self.collate([observation], imagine=True)
            prediction = self.sampler.run(inputs, [self.instructions.text_kv(observation.instruction)], imagine=True)
            assert prediction.latents is not None
            video = self._video.decode(prediction.latents)[0].permute(1, 2, 3, 0)
            return prediction.actions.cpu(), video.cpu()

    def collate(self, batch: Sequence[PreparedObservation], imagine: bool = False) -> PolicyInputs:
        """Stacks `batch` and draws its noise. With `imagine`, the future gets noise even if acting does not read it."""
        images, states, _, seeds, _, prefixes = zip(*batch, strict=True)
        frames = torch.stack(images)[:, :, None]
        if self.sampler.video is None:
            frames = self._video.encode(frames)
        needs_future = imagine or self.sampler.model.sees_future
        noises = [draw_noise(seed, self._spec.inputs, needs_future) for seed in seeds]
        video_noise, action_noise = map(torch.stack, zip(*noises, strict=True))
        inputs = PolicyInputs(frames, torch.stack(states), video_noise, action_noise)
        if not self._spec.architecture.max_delay:
            return inputs
        is_prefix = prefix_mask([len(prefix.raw) if prefix else 0 for prefix in prefixes], self.sampler.horizon)
        if is_prefix.any():
            action_noise[is_prefix] = torch.cat([prefix.normalized for prefix in prefixes if prefix])
        return inputs._replace(is_prefix=is_prefix)

    @contextmanager
    def _exclusive_inference(self) -> Iterator[None]:
        # Inference mode spares a CPU much bookkeeping. A CUDA graph does none anyway.
        on_cpu = self.device.type == "cpu"
        # Triton launches on the thread's current GPU, wherever the tensors are.
        on_own_gpu = nullcontext() if on_cpu else torch.cuda.device(self.device)
        with self._lock, on_own_gpu, torch.inference_mode(on_cpu), torch.no_grad():
            yield
