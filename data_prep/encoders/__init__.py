"""The frozen video and text encoders: Wan2.2's VAE and umT5, or the weight-free `tiny` pair."""

from pathlib import Path

import torch

from wamkit.configs.errors import UserError
from wamkit.configs.model import WAN
from wamkit.configs.spec import LATENT_CHANNELS, Encoders, Inputs
from wamkit.configs.system.hub import is_folder
from wamkit.data_prep.encoders.base import TextEncoder, VideoEncoder
from wamkit.data_prep.encoders.tiny import TEXT_DIM, HashedWords, TinyCodec
from wamkit.data_prep.encoders.weights import find_weights, hash_weights, read_config

TINY = "tiny"


def load_video_encoder(encoders: Encoders, device: torch.device | str, folder: str | None = None) -> VideoEncoder:
    """Loads the VAE that `encoders` records onto `device`. A local `folder` may stand in for its Hub name."""
    if encoders.name == TINY:
        return TinyCodec(torch.device(device))
    found = _find_verified_weights(folder or encoders.name, ["vae"], encoders.vae_hash)
    from wamkit.data_prep.encoders.wan import WanCodec

    return WanCodec(found, torch.device(device))


def load_text_encoder(inputs: Inputs, device: torch.device | str, folder: str | None = None) -> TextEncoder:
    """Loads the text encoder that `inputs` records onto `device`. A `folder` may stand in for its Hub name."""
    if inputs.encoders.name == TINY:
        return HashedWords(inputs.prompt, inputs.text_len)
    found = _find_verified_weights(
        folder or inputs.encoders.name, ["text_encoder", "tokenizer"], inputs.encoders.text_hash
    )
    from wamkit.data_prep.encoders.wan import Umt5

    return Umt5(found, inputs.prompt, inputs.text_len, torch.device(device))


def fetch_encoders(name: str, offline: bool = False) -> None:
    """Downloads the encoders `name` into the Hub cache. With `offline`, only checks that they are there."""
    if name != TINY:
        find_weights(name, offline=offline)


def identify_encoders(name: str) -> tuple[Encoders, int]:
    """Returns the record to store for the encoders `name`, and their text width. It loads no model.

    `name` is `tiny`, a Hub name or a folder.
    """
    if name == TINY:
        return Encoders(name=TINY), TEXT_DIM
    folder = find_weights(name)
    vae = read_config(folder / "vae")
    if (vae.get("z_dim"), vae.get("patch_size")) != (LATENT_CHANNELS, 2):
        raise UserError(f"the VAE of {name} is not Wan2.2's, with 48 channels and 16× in space; use {WAN}")
    encoders = Encoders(
        name=WAN if is_folder(name) else name,
        vae_hash=hash_weights(folder / "vae"),
        text_hash=hash_weights(folder / "text_encoder"),
    )
    return encoders, read_config(folder / "text_encoder")["d_model"]


def _find_verified_weights(name: str, parts: list[str], expected_hash: str | None) -> Path:
    folder = find_weights(name, parts)
    if not expected_hash:
        return folder
    found = hash_weights(folder / parts[0])
    if found != expected_hash:
        raise UserError(
            f"the {parts[0]} of {name} (hash {found}) is not the one that prepared the data (hash {expected_hash}); "
            "name the folder that prepare.encoders named then"
        )
    return folder
