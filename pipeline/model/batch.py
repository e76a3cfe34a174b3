"""What the model is fed.

Shape letters, here and in the rest of the model:
B samples; C latent channels; T, H, W latent frames, rows and columns; F video frames of a window;
M draws of action noise; K actions of a chunk; A action values; S state values;
L text positions; R distinct text rows; E text width; G groups of tokens that share a time; N tokens;
D an expert's width; h heads; d head size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor


class Conditions(NamedTuple):
    """The instruction and the state. A batch repeats instructions and padding, so each row is held once."""

    text: Tensor  # [R, E]; row 0 is the zero row that pads a prompt
    text_index: Tensor  # [B, L] into `text`
    state: Tensor  # [B, S], normalised; zeros where there is none
    has_state: Tensor  # [B] bool


class Batch(NamedTuple):
    latents: Tensor  # [B, C, T, H, W]
    frame_is_pad: Tensor  # [B, F] bool
    visible: Tensor  # [B, H, W] bool; false under a tile whose camera the source lacks
    actions: Tensor  # [B, K, A], normalised; zeros for an action-free sample
    action_is_pad: Tensor  # [B, K] bool
    has_actions: Tensor  # [B] bool
    conditions: Conditions


class Noise(NamedTuple):
    video: Tensor  # [B, C, T - 1, H, W]
    action: Tensor  # [B, M, K, A]
    tau_video: Tensor  # [B]; exactly 1 where τ-mixing put it there
    tau_action: Tensor  # [B, M]


Tensors = TypeVar("Tensors", Conditions, Batch, Noise)


def to_device(tensors: Tensors, device: torch.device) -> Tensors:
    moved: list[Any] = [
        item.to(device, non_blocking=device.type == "cuda") if isinstance(item, Tensor) else to_device(item, device)
        for item in cast(tuple[Any, ...], tensors)
    ]
    return type(tensors)(*moved)


def pack_text(embeddings: Sequence[Tensor], which: Sequence[int], length: int) -> tuple[Tensor, Tensor]:
    """`Conditions.text` and `text_index`, for distinct unpadded `embeddings` of which sample b has `which[b]`."""
    sizes = torch.tensor([len(embedding) for embedding in embeddings])
    positions = torch.arange(length)
    index = torch.where(positions < sizes[:, None], (sizes.cumsum(0) - sizes + 1)[:, None] + positions, 0)
    # Rounded up, so that matrix products meet few shapes and aligned ones.
    rows = 1 + int(sizes.sum())
    zeros = embeddings[0].new_zeros(1 + -rows % 16, embeddings[0].shape[1])
    return torch.cat([zeros[:1], *embeddings, zeros[1:]]), index[list(which)]
