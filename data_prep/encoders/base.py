"""The interfaces of video encoders and text encoders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

TEXT_DTYPE = torch.bfloat16  # as shards store it, so that acting sees the very numbers that training saw


class VideoEncoder(ABC):
    """A frozen codec between video and latents, which runs on `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    @abstractmethod
    def encode(self, video: Tensor) -> Tensor:
        """Encodes uint8 [B, 3, F, H, W] to latents [B, 48, 1 + (F − 1)/4, H/16, W/16] on the encoder's device."""

    @abstractmethod
    def encode_windows(self, frames: Tensor, windows: Tensor) -> Tensor:
        """Encodes videos that share frames. `windows` [B, F] indexes `frames`, uint8 [N, 3, H, W]."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Decodes `latents` to uint8 [B, 3, F, H, W]."""


def to_pixels(video: Tensor) -> Tensor:
    """Converts `video` from values in [−1, 1] to uint8."""
    return ((video.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


class TextEncoder(ABC):
    """A frozen encoder of instructions.

    Args:
        prompt: The text that is encoded, in which `{task}` stands for the instruction.
        text_len: The most tokens that a prompt may have.
    """

    def __init__(self, prompt: str, text_len: int) -> None:
        self.prompt = prompt
        self.text_len = text_len

    def embed(self, instructions: Sequence[str]) -> list[Tensor]:
        """Returns bf16 [length, text_dim] on the CPU for each instruction. A cut prompt keeps its end token."""
        tokens = [ids[:-1][: self.text_len - 1] + ids[-1:] for ids in self._prompt_tokens(instructions)]
        return [embedding.to(TEXT_DTYPE) for embedding in self._embed(tokens)]

    def is_cut(self, instructions: Sequence[str]) -> list[bool]:
        """Returns, for each of the `instructions`, whether its prompt is too long and so is cut."""
        return [len(ids) > self.text_len for ids in self._prompt_tokens(instructions)]

    def _prompt_tokens(self, instructions: Sequence[str]) -> list[list[int]]:
        return [self._tokenize(self.prompt.replace("{task}", instruction)) for instruction in instructions]

    @abstractmethod
    def _tokenize(self, prompt: str) -> list[int]:
        """Returns all tokens of `prompt`, followed by the end token."""

    @abstractmethod
    def _embed(self, tokens: list[list[int]]) -> list[Tensor]: ...
