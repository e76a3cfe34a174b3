"""A trained model as a robot uses it: camera frames, a state and an instruction in, a chunk of actions out."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from threading import Lock

import numpy as np
import torch
from cachetools import LRUCache, cached
from numpy.typing import ArrayLike
from torch import Tensor

from wamkit.checkpoints.folder import DTYPES, ActingPrecision, read_model
from wamkit.configs.errors import UserError
from wamkit.configs.settings import AttentionBackend
from wamkit.configs.spec import HORIZON, ModelSpec
from wamkit.data_prep.encoders import TINY, load_text_encoder, load_video_encoder
from wamkit.data_prep.encoders.base import TextEncoder, VideoEncoder
from wamkit.data_prep.encoders.tiny import TinyCodec
from wamkit.pipeline.data.normalization import Normalizer
from wamkit.pipeline.inference.action_sampler import ActionSampler, PolicyInputs
from wamkit.pipeline.inference.fp8 import quantize, require_acting_fp8
from wamkit.pipeline.inference.graphs import Graphs, Recorder
from wamkit.pipeline.inference.guards import StateNormalizer
from wamkit.pipeline.inference.instructions import Instructions
from wamkit.pipeline.inference.noise import draw_noise
from wamkit.pipeline.inference.observation import Observation, PreparedObservation, make_request
from wamkit.pipeline.model.attention_backends import require_attention, use_attention
from wamkit.pipeline.model.compile import RECOMPILE_LIMIT, compile_blocks
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import load_weights
from wamkit.pipeline.runtime.compile_cache import compile_cache
from wamkit.pipeline.runtime.device import choose_device, explain_out_of_memory

log = logging.getLogger(__name__)

CACHED_INSTRUCTIONS = 256  # embeddings of at most 1 MB each; fewer are kept as keys and values
FIRST_BATCH = 8  # the most that a first call warms up for, since each size takes time and memory


class Policy:
    """Threads may share one, and take turns.

    It takes the model and encoders over, and may quantize or compile them: do not change, cast, copy or save them.
    """

    def __init__(
        self,
        spec: ModelSpec,
        model: WorldActionModel,
        video: VideoEncoder,
        text: TextEncoder,
        clip: bool = False,
        *,
        compile: bool = True,
        fp8: bool = False,
        attention: AttentionBackend = "auto",
        allow_padding: bool = False,
    ) -> None:
        self.spec, self.model, self.video, self.text, self.clip = spec, model.requires_grad_(False), video, text, clip
        self.device = next(model.parameters()).device
        self.allow_padding = allow_padding
        self._states = StateNormalizer(spec)
        self._actions = Normalizer(spec.scaling.action, spec.scaling.mode)
        self._embeddings: LRUCache[str, Tensor] = LRUCache(CACHED_INSTRUCTIONS)
        self._embed = cached(self._embeddings, key=str, lock=Lock())(self._embed_anew)
        # Apart, so that a new instruction holds up no other thread's chunk.
        self._turn, self._text_turn = Lock(), Lock()
        # The tiny codec works on the host, where no graph can follow, so it runs ahead of the chunk.
        within = None if isinstance(video, TinyCodec) else video
        with self._acting():
            use_attention(model, "attention", attention, self.device)
            if fp8:
                quantize(model)
            self.chunk = ActionSampler(model, spec.inputs.latent_size, spec.inputs.text_len, within)
        self._kernels = ["fp8" if fp8 else str(self.chunk.dtype), attention]
        self._instructions = Instructions(lambda instruction: self.chunk.read(self._embed(instruction)))
        self.graphs: Graphs | None = None
        if compile and self.device.type == "cuda":
            compile_blocks(model)
            if within:
                video.encode = torch.compile(video.encode, dynamic=False)  # type: ignore[method-assign]
            self.graphs = Graphs(self.chunk, Recorder(self.device))

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        *,
        device: str | torch.device | None = None,
        text_device: str | torch.device | None = None,
        precision: ActingPrecision | None = None,
        video_steps: int | None = None,
        encoders: str | os.PathLike[str] | None = None,
        clip: bool = False,
        compile: bool = True,
        attention: AttentionBackend | None = None,
        allow_padding: bool = False,
    ) -> "Policy":
        """Loads a folder, URL or Hub name, by default to a GPU if there is one and in the stored precision.

        `video_steps` replaces the stored number of video passes. `encoders` is a folder that stands in for the
        encoders' Hub name. `clip` holds actions to the range seen in training. `compile` applies on a GPU,
        and `attention` chooses its kernels there, as `train.attention` does. `allow_padding` accepts frames with
        black bars, for a model that was trained on such frames.
        """
        folder, device = read_model(source, revision), choose_device(device)
        if precision not in (None, *DTYPES, "fp8"):
            raise UserError(f"precision={precision!r} is not fp32, bf16 or fp8")
        if fp8 := precision == "fp8":
            require_acting_fp8("precision=fp8", device)
        attention = attention or "auto"
        require_attention("attention", attention)
        spec, stand_in = folder.config.acting_spec(video_steps), os.fspath(encoders) if encoders else None
        if stand_in and spec.inputs.encoders.name == TINY:
            raise UserError(f"{source} has the built-in tiny encoders, which no folder stands in for; leave it out")
        text_device = choose_device(text_device or device)
        dtype = DTYPES["bf16" if fp8 else precision or folder.config.precision]
        with explain_out_of_memory('text_device="cpu" (--text-device cpu) keeps the 11 GB text encoder off it'):
            video = load_video_encoder(spec.inputs.encoders, device, stand_in)
            text = load_text_encoder(spec.inputs, text_device, stand_in)
            model = load_weights(WorldActionModel.on_meta(spec), folder.tensors(), device, dtype, str(source))
            return cls(
                spec,
                model,
                video,
                text,
                clip,
                compile=compile,
                fp8=fp8,
                attention=attention,
                allow_padding=allow_padding,
            )

    @property
    def cameras(self) -> list[str]:
        return [tile.camera for tile in self.spec.inputs.tiles]

    def warm_up(self, max_batch: int = 1) -> None:
        """Compiles and captures all that batches up to this size need on a GPU. Otherwise the first call does."""
        if not isinstance(max_batch, int) or max_batch < 1:
            raise UserError(f"max_batch should be a whole number from 1, not {max_batch!r:.40}")
        if self.graphs is None or max_batch <= self.graphs.largest:
            return
        inputs = self.spec.inputs
        blank = PreparedObservation(
            torch.zeros(3, *inputs.image_size, dtype=torch.uint8), torch.zeros(inputs.state_dim), "", 0
        )
        shapes = [self.spec.architecture.model_dump(), inputs.latent_size, inputs.text_len, *self._kernels, max_batch]
        # The limit belongs to a thread, and past its default the larger batches would run uncompiled.
        limit = torch._dynamo.config.patch(recompile_limit=max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT))
        with self._acting(), limit, compile_cache(self.device, "act", *shapes):
            self.chunk.read(torch.zeros(1, inputs.text_dim))
            self.graphs.capture(self._given([blank]), max_batch)

    def act(
        self, images: Mapping[str, ArrayLike], state: ArrayLike | None, instruction: str, seed: int | None = None
    ) -> np.ndarray:
        """float32 [32, action size], in the robot's own units."""
        return self.act_batch([Observation(images, state, instruction, seed)])[0]

    def act_batch(self, observations: Sequence[Observation]) -> np.ndarray:
        """[observations, 32, action size]. Each gets the actions that it would get alone, up to rounding."""
        return require_finite(self.run([self.prepare(observation) for observation in observations]))

    def imagine(
        self, images: Mapping[str, ArrayLike], state: ArrayLike | None, instruction: str, seed: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions of `act`, and the tiled cameras at steps 0, 4, …, 32 as uint8 [9, height, width, 3]."""
        request = self.prepare(Observation(images, state, instruction, seed))
        with self._acting():
            given = self._given([request], imagine=True)
            result = self.chunk.run(given, [self._instructions[instruction]], imagine=True)
            assert result.latents is not None
            video = self.video.decode(result.latents)[0].permute(1, 2, 3, 0)
            return require_finite(self._restore(result.actions))[0], video.cpu().numpy()

    def is_cached(self, instruction: object) -> bool:
        """Whether `prepare` can do without the text encoder, which may take seconds."""
        return isinstance(instruction, str) and instruction in self._embeddings

    def prepare(self, observation: Observation) -> PreparedObservation:
        request = make_request(observation, self.spec.inputs, self._states, self.allow_padding)
        self._embed(request.instruction)  # Into the cache now, so that text which the encoder fails on fails alone.
        return request

    def run(self, requests: Sequence[PreparedObservation]) -> np.ndarray:
        """The actions of a batch. Pass each chunk through `require_finite` before a robot gets it."""
        if not requests:
            return np.empty((0, HORIZON, self.spec.inputs.action_dim), np.float32)
        if self.graphs and not self.graphs.largest:
            self.warm_up(min(len(requests), FIRST_BATCH))
        with self._acting():
            given, texts = self._given(requests), [self._instructions[request.instruction] for request in requests]
            return self._restore(self.graphs.run(given, texts) if self.graphs else self.chunk.run(given, texts).actions)

    @contextmanager
    def _acting(self) -> Iterator[None]:
        # Inference mode spares a CPU much bookkeeping. A graph has none to spare.
        with self._turn, torch.inference_mode(self.device.type == "cpu"), torch.no_grad():
            yield

    def _given(self, requests: Sequence[PreparedObservation], imagine: bool = False) -> PolicyInputs:
        images, states, _, seeds = zip(*requests, strict=True)
        frames, future = torch.stack(images)[:, :, None], imagine or self.model.sees_future
        noises = zip(*(self.noise(seed, future) for seed in seeds), strict=True)
        if self.chunk.video is None:
            frames = self.video.encode(frames)
        return PolicyInputs(frames, torch.stack(states), *map(torch.stack, noises))

    def noise(self, seed: int | None, future: bool = True) -> tuple[Tensor, Tensor]:
        """Of the future and of the actions. It depends on the seed alone, so on neither batch nor device."""
        return draw_noise(seed, self.spec.inputs, future)

    def _embed_anew(self, instruction: str) -> Tensor:
        inputs = self.spec.inputs
        with self._text_turn:
            is_cut, embedding = self.text.is_cut([instruction])[0], self.text.embed([instruction])[0]
        if is_cut:
            log.warning("only the first %d tokens of the prompt for %.60r are read", inputs.text_len, instruction)
        if embedding.shape[1] != inputs.text_dim:
            raise UserError(
                f"the model reads text of width {inputs.text_dim}, and its encoder gives {embedding.shape[1]}"
            )
        return embedding

    def _restore(self, normalised: Tensor) -> np.ndarray:
        actions = self._actions.unnormalize(normalised.cpu()).numpy()
        if not self.clip:
            return actions
        seen = self.spec.scaling.action
        # An infinity is a fault to report, not a value to hold in range.
        return np.where(np.isfinite(actions), actions.clip(seen.min, seen.max), actions).astype(np.float32)


def require_finite(actions: np.ndarray) -> np.ndarray:
    if not np.isfinite(actions).all():
        raise UserError("the model gave actions that are not finite, so none are returned; check its weights")
    return actions
