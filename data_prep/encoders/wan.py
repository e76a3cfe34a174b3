"""Wan2.2's VAE and umT5. Importing this module takes seconds."""

import html
from collections import defaultdict
from pathlib import Path
from typing import override

import ftfy
import torch
from diffusers import AutoencoderKLWan
from torch import Tensor
from transformers import AutoTokenizer, UMT5EncoderModel

from wamkit.data_prep.encoders import wan_frames
from wamkit.data_prep.encoders.base import TEXT_DTYPE, TextEncoder, VideoEncoder, to_pixels

GPU_BATCH_PIXELS = 8 * 9 * 224 * 448  # of all frames of the videos in a batch; a CPU gains nothing from batches
GPU_BATCH_PROMPTS = 64


class WanCodec(VideoEncoder):
    """Wan2.2's VAE, loaded from `folder`. Its latents are standardised with the VAE's own mean and spread."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        super().__init__(device)
        vae = AutoencoderKLWan.from_pretrained(folder / "vae", torch_dtype=self.dtype, use_safetensors=True)
        self.vae = vae.to(device).requires_grad_(False)
        wan_frames.use_channels_last(self.vae.encoder)
        self.mean = torch.tensor(vae.config.latents_mean, device=device).view(-1, 1, 1, 1)
        self.std = torch.tensor(vae.config.latents_std, device=device).view(-1, 1, 1, 1)

    @override
    def encode(self, video: Tensor) -> Tensor:
        latents = wan_frames.encode(self.vae, video.to(self.device)).movedim(4, 1)
        return ((latents - self.mean) / self.std).to(self.dtype).contiguous()

    @override
    def encode_windows(self, frames: Tensor, windows: Tensor) -> Tensor:
        # A frame crosses to the GPU once, not once for each of its windows.
        frames = frames.to(self.device)
        windows = windows.to(self.device)
        window_pixels = windows.shape[1] * frames[0, 0].numel()
        batch_size = max(1, GPU_BATCH_PIXELS // window_pixels) if self.device.type == "cuda" else 1
        return torch.cat([self.encode(frames[batch].transpose(1, 2)) for batch in windows.split(batch_size)])

    @torch.no_grad()
    @override
    def decode(self, latents: Tensor) -> Tensor:
        return to_pixels(self.vae.decode((latents.to(self.device) * self.std + self.mean).to(self.dtype)).sample)


class Umt5(TextEncoder):
    """Wan2.2's text encoder, loaded from `folder`."""

    def __init__(self, folder: Path, prompt: str, text_len: int, device: torch.device) -> None:
        super().__init__(prompt, text_len)
        self.device = device
        # A model folder chooses this repository, so the code that its tokenizer may name must never run.
        self.tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer", trust_remote_code=False)
        # It is bf16 on a CPU too, since the released checkpoints were trained on that, and float32 would take 22 GB.
        model = UMT5EncoderModel.from_pretrained(folder / "text_encoder", dtype=TEXT_DTYPE, use_safetensors=True)
        self.model = model.to(device).requires_grad_(False)

    def _tokenize(self, prompt: str) -> list[int]:
        cleaned = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        return list(self.tokenizer(cleaned, verbose=False).input_ids)

    def _embed(self, tokens: list[list[int]]) -> list[Tensor]:
        # Prompts of one length go together, so nothing is padded. On a CPU each goes alone, which gives the same bits
        # whatever else is asked for.
        by_length = defaultdict(list)
        for position, ids in enumerate(tokens):
            by_length[len(ids)].append(position)
        batch_size = GPU_BATCH_PROMPTS if self.device.type == "cuda" else 1
        embeddings: dict[int, Tensor] = {}
        for positions in by_length.values():
            for start in range(0, len(positions), batch_size):
                batch = positions[start : start + batch_size]
                input_ids = torch.tensor([tokens[position] for position in batch], device=self.device)
                embeddings.update(zip(batch, self.model(input_ids).last_hidden_state.cpu(), strict=True))
        return [embeddings[position] for position in range(len(tokens))]
