"""Wan's encoders with random weights. The VAE's encoder has its real size; nothing else here is timed."""

import zlib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from wamkit.configs.spec import LATENT_CHANNELS, SPACE_FACTOR, Inputs
from wamkit.data_prep.encoders import TINY, load_video_encoder
from wamkit.data_prep.encoders.base import TextEncoder, VideoEncoder
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS

VAE_WIDTH = 160


class RandomText(TextEncoder):
    """Stands in for the text encoder, which is no part of a chunk's time, since a policy caches its results."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs.prompt, inputs.text_len)
        self.width = inputs.text_dim

    def _tokenize(self, prompt: str) -> list[int]:
        return [zlib.crc32(prompt.encode())] * min(PROMPT_TOKENS, self.text_len)

    def _embed(self, tokens: list[list[int]]) -> list[Tensor]:
        return [torch.randn(len(ids), self.width, generator=torch.Generator().manual_seed(ids[0])) for ids in tokens]


def random_codec(inputs: Inputs, device: torch.device) -> VideoEncoder:
    """Returns the video encoder that `inputs` names, on `device`, with random weights if it is Wan's."""
    with TemporaryDirectory(prefix="wamkit-") as folder:
        if inputs.encoders.name != TINY:
            random_vae("cpu").save_pretrained(Path(folder, "vae"))
        return load_video_encoder(inputs.encoders, device, folder)


def write_encoders(folder: Path) -> None:
    """Writes a random VAE and a very small text encoder to `folder`, which `prepare.encoders` can then name."""
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    random_vae("cpu").save_pretrained(folder / "vae")
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁")]
    T5Tokenizer(vocab=pieces, extra_ids=0).save_pretrained(folder / "tokenizer")
    config = UMT5Config(vocab_size=len(pieces), d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    UMT5EncoderModel(config).save_pretrained(folder / "text_encoder")


def vae_flops(inputs: Inputs, frames: int) -> int:
    """Returns the arithmetic of encoding one video of `frames` frames. The tiny codec multiplies no matrices."""
    if inputs.encoders.name == TINY:
        return 0
    from wamkit.data_prep.encoders import wan_frames

    vae = random_vae("meta").requires_grad_(False)
    wan_frames.use_channels_last(vae.encoder)
    with FlopCounterMode(display=False) as counter:
        wan_frames.encode(vae, torch.empty(1, 3, frames, *inputs.image_size, dtype=torch.uint8, device="meta"))
    return counter.get_total_flops()


def random_vae(device: str, decoder_width: int = 8) -> Any:
    """Returns Wan2.2's VAE with random weights. No benchmark runs its decoder, whose real width is 256."""
    from diffusers import AutoencoderKLWan

    with torch.device(device), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return AutoencoderKLWan(
            base_dim=VAE_WIDTH,
            decoder_base_dim=decoder_width,
            z_dim=LATENT_CHANNELS,
            is_residual=True,
            in_channels=12,
            out_channels=12,
            patch_size=2,
            scale_factor_spatial=SPACE_FACTOR,
            latents_mean=[0.0] * LATENT_CHANNELS,
            latents_std=[1.0] * LATENT_CHANNELS,
        )
