"""A trained model as a robot uses it: camera frames, a state and an instruction go in, and actions come out."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from wamkit.checkpoints.folder import ActingPrecision, read_model
from wamkit.configs.errors import UserError
from wamkit.configs.spec import ModelSpec
from wamkit.configs.train import AttentionBackend
from wamkit.data_prep.encoders.base import TextEncoder, VideoEncoder
from wamkit.pipeline.data.normalization import Normalizer, to_absolute
from wamkit.pipeline.inference.executor import ChunkExecutor
from wamkit.pipeline.inference.guards import StateNormalizer, require_finite
from wamkit.pipeline.inference.loading import load_parts
from wamkit.pipeline.inference.noise import draw_noise
from wamkit.pipeline.inference.observation import Observation, PreparedObservation, prepare_observation
from wamkit.pipeline.inference.prefix import PrefixNormalizer
from wamkit.pipeline.model.attention_backends import require_attention
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.runtime.device import explain_out_of_memory

FIRST_BATCH = 8  # A first call warms up for at most this batch size, since each size takes time and memory.


class Policy:
    """Turns a robot's observations into chunks of actions. Load one with `Policy.from_pretrained`.

    Several threads may share a policy, and their chunks then run one after another. The policy owns its model and
    encoders, and may quantize or compile them, so do not change, cast, copy or save them.

    Args:
        spec: The model's description: its architecture, cameras, sizes and statistics.
        model: The model, on the device and in the precision in which it will act.
        video: The encoder for camera frames.
        text: The encoder for instructions.
        fp8: Whether to quantize `model`, which must be in bf16. The other options are those of `from_pretrained`.

    Attributes:
        spec: As above. For example, `spec.inputs.fps` is the rate at which the actions should be played.
        device: The model's device.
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
        if spec.robots or not spec.inputs.action_dim:
            raise UserError("a policy needs the model of one robot, with actions; load it with Policy.from_pretrained")
        self.spec = spec
        self.model = model.requires_grad_(False)
        self.video = video
        self.text = text
        self.clip = clip
        self.allow_padding = allow_padding
        self.executor = ChunkExecutor(spec, model, video, text, compile=compile, fp8=fp8, attention=attention)
        self.device = self.executor.device
        self._normalizers = (StateNormalizer(spec), PrefixNormalizer(spec))
        self._action_normalizer = Normalizer(spec.scaling.action, spec.scaling.mode)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        revision: str | None = None,
        *,
        robot: str | None = None,
        device: str | torch.device | None = None,
        text_device: str | torch.device | None = None,
        precision: ActingPrecision | None = None,
        video_steps: int | None = None,
        action_steps: int | None = None,
        encoders: str | os.PathLike[str] | None = None,
        clip: bool = False,
        compile: bool = True,
        attention: AttentionBackend | None = None,
        allow_padding: bool = False,
    ) -> "Policy":
        """Loads a model, with the encoders that it names. It runs no code from the folder.

        Args:
            source: A model folder, a checkpoint, or a run for its last checkpoint; or a Hub name such as `OWNER/NAME`.
            revision: A branch, tag or commit of a Hub model.
            robot: The robot to act as, for a model of several.
            device: Where the model runs. The default is a GPU if there is one.
            text_device: Where the text encoder runs. The default is `device`, and "cpu" saves 11 GB of GPU memory.
            precision: "fp32", "bf16" or "fp8". The default is the stored precision.
            video_steps: The number of video passes for each chunk, in place of the stored number.
            action_steps: The number of denoising steps for each chunk, in place of the stored number.
            encoders: A folder that stands in for the encoders' Hub name. It must hold the same weights.
            clip: Whether to hold each action value to the range seen in training.
            compile: Whether, on a GPU, to compile the model and run each chunk as one CUDA graph.
            attention: The attention kernels on a GPU, as in `train.attention`. The default is "auto".
            allow_padding: Whether to accept frames with black bars, for a model that was trained on such frames.

        Returns:
            The policy. On a GPU, call `warm_up` before the robot moves.

        Raises:
            UserError: The model is missing or damaged, an option does not suit it or the device, or memory runs out.
        """
        attention = attention or "auto"
        require_attention("attention", attention)
        fp8 = precision == "fp8"
        folder = read_model(source, revision).for_acting(robot)
        with explain_out_of_memory('text_device="cpu" (--text-device cpu) keeps the 11 GB text encoder off it'):
            parts = load_parts(folder, device, text_device, precision, video_steps, action_steps, encoders)
            return cls(*parts, clip, compile=compile, fp8=fp8, attention=attention, allow_padding=allow_padding)

    @property
    def cameras(self) -> list[str]:
        """The names of the cameras that `act` needs a frame from."""
        return [tile.camera for tile in self.spec.inputs.tiles]

    def warm_up(self, max_batch: int = 1) -> None:
        """Compiles and captures the CUDA graphs now, which the first call would otherwise do. A CPU needs none.

        Args:
            max_batch: The largest batch that will run at once. A larger batch is split.

        Raises:
            UserError: `max_batch` is not a whole number from 1.
        """
        if not isinstance(max_batch, int) or max_batch < 1:
            raise UserError(f"max_batch should be a whole number from 1, not {max_batch!r:.40}")
        self.executor.warm_up(max_batch)

    def act(
        self,
        images: Mapping[str, ArrayLike],
        state: ArrayLike | None,
        instruction: str,
        seed: int | None = None,
        prev_chunk_left_over: ArrayLike | None = None,
        inference_delay: int | None = None,
    ) -> np.ndarray:
        """Predicts the robot's next actions.

        Args:
            images: An RGB frame for each of `cameras`, as uint8 [height, width, 3] of any size. Others are ignored.
            state: The robot's state in the units of the training data, or None for a model that reads none.
            instruction: What the robot should do.
            seed: Fixes the noise, and so the actions. Without one, the noise is new each time.
            prev_chunk_left_over: The previous chunk's actions from this observation's time on, as they were returned.
            inference_delay: How many of those the robot executes while it waits, up to the model's `max_delay`. The
                result begins with them, and continues from them.

        Returns:
            The actions as float32 [horizon, action size], in the units of the training data.

        Raises:
            UserError: An input is missing, malformed, padded or far from the data, or an action is not finite.
        """
        return self.act_batch([Observation(images, state, instruction, seed, prev_chunk_left_over, inference_delay)])[0]

    def act_batch(self, observations: Sequence[Observation]) -> np.ndarray:
        """Predicts actions for several robots at once. Each gets the actions that it would get alone, up to rounding.

        Args:
            observations: The arguments of `act`, for each robot.

        Returns:
            The actions as float32 [observations, horizon, action size].

        Raises:
            UserError: `act` would raise it for one of the observations.
        """
        return require_finite(self.run([self.prepare(observation) for observation in observations]))

    def imagine(
        self,
        images: Mapping[str, ArrayLike],
        state: ArrayLike | None,
        instruction: str,
        seed: int | None = None,
        prev_chunk_left_over: ArrayLike | None = None,
        inference_delay: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predicts the actions and the video that goes with them. It takes and refuses the same inputs as `act`.

        Returns:
            The actions of `act`, and the tiled cameras at the window's frames as uint8 [frames, height, width, 3].
        """
        request = self.prepare(Observation(images, state, instruction, seed, prev_chunk_left_over, inference_delay))
        actions, video = self.executor.imagine(request)
        return require_finite(self._to_robot_units(actions, [request]))[0], video.numpy()

    def is_cached(self, instruction: object) -> bool:
        """Returns whether `prepare` can handle `instruction` without the text encoder, which may take seconds."""
        return instruction in self.executor.instructions

    def prepare(self, observation: Observation) -> PreparedObservation:
        """Does the first half of `act`, which a server needs apart so that one bad request cannot spoil a batch.

        Returns:
            The checked `observation` for `run`, with its cameras tiled and its state normalised.

        Raises:
            UserError: `act` would refuse the observation.
        """
        prepared = prepare_observation(observation, self.spec.inputs, *self._normalizers, self.allow_padding)
        # Encoding the text now means that an instruction which the encoder fails on fails alone.
        self.executor.instructions.embedding(prepared.instruction)
        return prepared

    def run(self, requests: Sequence[PreparedObservation]) -> np.ndarray:
        """Does the second half of `act`, for a batch of `requests` from `prepare`.

        Returns:
            The actions as float32 [requests, horizon, action size]. Check that they are finite before a robot moves.
        """
        if not requests:
            return np.empty((0, self.spec.inputs.horizon, self.spec.inputs.action_dim), np.float32)
        if not self.executor.is_warm:
            self.warm_up(min(len(requests), FIRST_BATCH))
        return self._to_robot_units(self.executor.run(requests), requests)

    def noise(self, seed: int | None, future: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the future video's and the actions' noise for `seed`. It depends on neither batch nor device."""
        return draw_noise(seed, self.spec.inputs, future)

    def _to_robot_units(self, normalized: torch.Tensor, requests: Sequence[PreparedObservation]) -> np.ndarray:
        states = torch.stack([request.raw_state for request in requests])
        learned = self._action_normalizer.unnormalize(normalized)
        actions = to_absolute(learned, states, self.spec.scaling.relative).numpy()
        if self.clip:
            seen = self.spec.scaling.absolute_action
            # An infinity is a fault to report, so it is not clipped into range.
            actions = np.where(np.isfinite(actions), actions.clip(seen.min, seen.max), actions).astype(np.float32)
        for chunk, request in zip(actions, requests, strict=True):
            if request.prefix:  # The robot is already executing these, so neither rounding nor `clip` may change them.
                chunk[: len(request.prefix.raw)] = request.prefix.raw
        return actions
