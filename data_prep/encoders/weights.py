"""Finds the folder that holds Wan's encoders, and tells one set of weights from another."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from wamkit.configs.errors import UserError
from wamkit.configs.model import WAN
from wamkit.configs.system import hub, storage

PARTS = ("vae", "text_encoder", "tokenizer")
UMT5_WIDTH = 4096
HASHED_PIECES = 16
HASHED_PIECE_VALUES = 4096


def find_weights(name: str, parts: Sequence[str] = PARTS, offline: bool = False) -> Path:
    """Returns a folder with those `parts` of the encoders: `name` itself, or that Hub model's cached copy.

    It downloads what the cache lacks, unless `offline` is set.
    """
    if hub.is_folder(name):
        folder = Path(name).expanduser()
    else:
        patterns = [f"{part}/*" for part in parts]
        with suppress(UserError):
            folder = hub.download(name, "model", patterns, offline=True)
            if all(_is_complete(folder / part) for part in parts):
                return folder
        folder = hub.download(name, "model", patterns, offline)
    if missing := [part for part in parts if not _is_complete(folder / part)]:
        raise UserError(
            f"{name} has no complete {', '.join(missing)}; encoders are `tiny`, or a folder or hf://OWNER/NAME laid "
            f"out like {WAN}, with safetensors weights, which `wam fetch` downloads"
        )
    return folder


def _is_complete(part: Path) -> bool:
    if part.name == "tokenizer":
        has_vocabulary = (part / "tokenizer.json").exists() or (part / "spiece.model").exists()
        return has_vocabulary and (part / "tokenizer_config.json").exists()
    files = _weight_files(part)
    return (part / "config.json").exists() and bool(files) and all(file.exists() for file in files)


def _weight_files(part: Path) -> list[Path]:
    stem = "diffusion_pytorch_model" if part.name == "vae" else "model"
    index = part / f"{stem}.safetensors.index.json"
    if not index.exists():
        return [part / f"{stem}.safetensors"]
    return [part / name for name in sorted(set(storage.read_json(str(index))["weight_map"].values()))]


def read_config(part: Path) -> dict[str, Any]:
    """Returns the config.json in the folder `part`."""
    return dict(storage.read_json(str(part / "config.json")))


def hash_weights(part: Path) -> str:
    """Hashes the name, shape and values of every tensor in the folder `part`, however they are split into files.

    A large tensor is sampled at 16 places, which tells trained models apart without reading 11 GB at every start.
    """
    hashes = {}
    for path in _weight_files(part):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_tensor(name)
                    digest = hashlib.sha256(str(list(tensor.shape)).encode())
                    for piece in tensor.flatten().tensor_split(HASHED_PIECES):
                        digest.update(piece[:HASHED_PIECE_VALUES].float().numpy().tobytes())
                    hashes[name] = digest.hexdigest()
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); download it again") from None
    config = read_config(part)
    standardising = [config.get("latents_mean"), config.get("latents_std")]
    return hashlib.sha256(repr([sorted(hashes.items()), standardising]).encode()).hexdigest()[:32]
