"""What a robot sends to a policy, and how it is checked and prepared."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import Inputs, ModelSpec
from wamkit.data_prep.images import tile_images
from wamkit.pipeline.inference.guards import StateNormalizer, refuse_padding
from wamkit.pipeline.inference.prefix import Prefix, PrefixNormalizer

MAX_INSTRUCTION = 10_000  # This counts characters, of which the model reads about 500.


class Observation(NamedTuple):
    """The arguments of one `Policy.act`, as an item of `Policy.act_batch`.

    Attributes:
        images: An RGB frame for each of the policy's cameras, as uint8 [height, width, 3] of any size.
        state: The robot's state in the units of the training data, or None for a model that reads none.
        instruction: What the robot should do.
        seed: Fixes the noise. Without one, the noise is new each time.
        prev_chunk_left_over: The previous chunk's actions [rows, action size] from this observation's time on.
        inference_delay: How many of those the robot executes before the new chunk arrives.
    """

    images: Mapping[str, ArrayLike]
    state: ArrayLike | None
    instruction: str
    seed: int | None = None
    prev_chunk_left_over: ArrayLike | None = None
    inference_delay: int | None = None


class PreparedObservation(NamedTuple):
    """An observation that has been checked and prepared, so it can no longer spoil a batch."""

    image: Tensor  # uint8 [3, H, W]
    state: Tensor  # [S], normalised
    instruction: str
    seed: int | None
    raw_state: Tensor  # [S], in the robot's units and never clamped, since relative actions are added to it
    prefix: Prefix | None = None


def blank_observation(spec: ModelSpec, instruction: str) -> Observation:
    """Returns black frames and the mean state for the model of `spec`, for warming up and timing."""
    images = {tile.camera: np.zeros((tile.height, tile.width, 3), np.uint8) for tile in spec.inputs.tiles}
    return Observation(images, spec.scaling.state.mean, instruction, 0)


def prepare_observation(
    observation: Observation,
    inputs: Inputs,
    normalize_state: StateNormalizer,
    normalize_prefix: PrefixNormalizer,
    allow_padding: bool,
) -> PreparedObservation:
    """Checks `observation` against the model's `inputs`, tiles its cameras, and normalises its state and prefix.

    Raises:
        UserError: Something is missing, malformed or far from the training data. Frames with black bars are refused
            unless `allow_padding` is set.
    """
    cameras = [tile.camera for tile in inputs.tiles]
    if not isinstance(observation, tuple | list):
        raise UserError(f"a batch should be a list of Observation, and this one holds a {type(observation).__name__}")
    images, state, instruction, seed, left_over, delay = Observation(*observation)
    if not isinstance(images, Mapping):
        raise UserError(f"images should be a dict with a frame for each of {format_list(cameras)}")
    if missing := [camera for camera in cameras if camera not in images]:
        raise UserError(f"no image for the camera {format_list(missing)}; got {format_list(images) or 'none'}")
    if not isinstance(instruction, str) or len(instruction) > MAX_INSTRUCTION:
        raise UserError(f"the instruction should be text of at most {MAX_INSTRUCTION:,} characters")
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise UserError(f"the seed should be a whole number from 0, not {seed!r:.40}")
    frames = {camera: _checked_frame(camera, images[camera]) for camera in cameras}
    if not allow_padding:
        for camera, frame in frames.items():
            refuse_padding(camera, frame)
    image = tile_images(frames, inputs.tiles)
    values = _checked_state(state, inputs.state_dim)
    raw_state = torch.from_numpy(values)
    prefix = normalize_prefix(left_over, delay, raw_state)
    return PreparedObservation(image, normalize_state(values), instruction, seed, raw_state, prefix)


def _checked_frame(camera: str, image: ArrayLike) -> np.ndarray:
    frame = np.asarray(image)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise UserError(f"{camera} should be RGB as uint8 [height, width, 3], not {frame.dtype} {list(frame.shape)}")
    return frame


def _checked_state(state: ArrayLike | None, size: int) -> np.ndarray:
    try:
        # Shards hold float32, and a nearly constant value would magnify any other rounding.
        with np.errstate(over="ignore"):
            values = np.array([] if state is None else state, np.float32)
    except (TypeError, ValueError):
        raise UserError(f"the state should be {size} numbers") from None
    if values.shape != (size,):
        found = "none" if state is None else list(values.shape)
        raise UserError(f"the state should be {size} values, not {found}")
    if not np.isfinite(values).all():
        raise UserError(f"the state is not finite at index {format_list(np.flatnonzero(~np.isfinite(values)))}")
    return values
