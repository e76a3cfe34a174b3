"""The tensors that the model is trained on.

These letters name the axes of tensors, here and in the rest of the model:

    B        samples in a batch
    C        latent channels
    T, H, W  latent frames, rows and columns. Frame 0 is the current frame, and the others are the future.
    F        video frames in a window
    K        actions in a chunk
    A, S     values in an action, and in a state
    M        draws of action noise for each sample (`train.action_draws`)
    L        text positions
    R, E     distinct text rows in a batch, and their width
    G, N     groups of tokens that share a time, and tokens
    D        an expert's width
    h, d     attention heads, and the size of each
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from wamkit.configs.spec import TIME_FACTOR


class Conditions(NamedTuple):
    """The instruction and the robot's state. A batch repeats instructions and padding, so it holds each row once."""

    text: Tensor  # [R, E]; row 0 is the zero row that pads a prompt
    text_index: Tensor  # [B, L]; the row of `text` at each position
    state: Tensor  # [B, S], normalised; zeros where there is none
    has_state: Tensor  # [B] bool
    robot: Tensor  # [B] int64; the position in `ModelSpec.robots`, and 0 with one robot or for video of no robot


class Batch(NamedTuple):
    """Clean training samples. Each is one window of an episode."""

    latents: Tensor  # [B, C, T, H, W]
    frame_is_pad: Tensor  # [B, F] bool; true past the episode's end
    visible: Tensor  # [B, H, W] bool; false under a tile whose camera the source lacks
    actions: Tensor  # [B, K, A], normalised; zeros for an action-free sample
    action_is_pad: Tensor  # [B, K] bool; true past the episode's end
    has_actions: Tensor  # [B] bool
    action_value_mask: Tensor  # [B, A] bool; false for the values that the sample's robot lacks, which are zeros
    conditions: Conditions

    @property
    def future_mask(self) -> Tensor:
        """Which future latents [B, T - 1, H, W] are targets: those of a real camera, before the episode's end."""
        frame_mask = ~self.frame_is_pad[:, 1:].unflatten(1, (-1, TIME_FACTOR)).all(2)
        return frame_mask[:, :, None, None] & self.visible[:, None]

    @property
    def action_mask(self) -> Tensor:
        """Which actions [B, K] are targets: those of a sample that has actions, before the episode's end."""
        return ~self.action_is_pad & self.has_actions[:, None]


class Noise(NamedTuple):
    """The Gaussian noise and the noise level τ of each sample. τ = 0 is clean data, and τ = 1 is pure noise."""

    video: Tensor  # [B, C, T - 1, H, W]
    action: Tensor  # [B, M, K, A]
    tau_video: Tensor  # [B]; exactly 1 where τ-mixing put it there
    tau_action: Tensor  # [B, M]
    # [B, K] bool; true for each sample's first few actions, which stay clean. It is None without `model.max_delay`.
    is_prefix: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        """Returns the fields that are not None. `Noise(*tensors)` puts them together again."""
        return [tensor for tensor in self if tensor is not None]

    @property
    def tau_of_each_action(self) -> Tensor:
        """`tau_action` in a shape that broadcasts to [B, M, K, A], with 0 for the actions of the prefix."""
        tau = self.tau_action[..., None, None]
        return tau if self.is_prefix is None else torch.where(self.is_prefix[:, None, :, None], 0.0, tau)


def to_device[Tensors: (Conditions, Batch, Noise)](tensors: Tensors, device: torch.device) -> Tensors:
    """Returns `tensors` on `device`. A copy to a GPU does not wait for it."""
    moved: list[Any] = [
        item.to(device, non_blocking=device.type == "cuda") if isinstance(item, Tensor) else to_device(item, device)
        for item in cast(tuple[Any, ...], tensors)
        if item is not None  # Only a last field can be None, which is then its default.
    ]
    return type(tensors)(*moved)


def pack_text(embeddings: Sequence[Tensor], prompt_ids: Sequence[int], length: int) -> tuple[Tensor, Tensor]:
    """Packs the prompts of a batch into one table of rows.

    Args:
        embeddings: The unpadded embedding [tokens, E] of each distinct prompt.
        prompt_ids: For each sample, the position of its prompt in `embeddings`.
        length: L, the length to which prompts are padded.

    Returns:
        `Conditions.text` and `Conditions.text_index`.
    """
    sizes = torch.tensor([len(embedding) for embedding in embeddings])
    first_rows = sizes.cumsum(0) - sizes + 1
    positions = torch.arange(length)
    index = torch.where(positions < sizes[:, None], first_rows[:, None] + positions, 0)
    # The rows are rounded up to a multiple of 16, so that matrix products meet few shapes, and aligned ones.
    rows = 1 + int(sizes.sum())
    zeros = embeddings[0].new_zeros(1 + -rows % 16, embeddings[0].shape[1])
    return torch.cat([zeros[:1], *embeddings, zeros[1:]]), index[list(prompt_ids)]
