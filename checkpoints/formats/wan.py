"""Reads Wan2.2's video model, in its original layout or in that of diffusers."""

import re

from torch import Tensor

from wamkit.checkpoints.tensors import TensorFiles
from wamkit.configs.errors import UserError
from wamkit.configs.model import WAN
from wamkit.configs.system import storage

PREFIX = "mixtures.video."
STEM = "diffusion_pytorch_model"
# The files of a Hub repository that hold the video model, in either layout.
HUB_FILES = ("config.json", f"{STEM}*", "transformer/*")
# These substitutions turn the names of diffusers into Wan's original ones.
FROM_DIFFUSERS = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"\.scale_shift_table": ".modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.to_out\.0\.": ".o.",
    r"\.norm2\.": ".norm3.",
    r"\.ffn\.net\.0\.proj\.": ".ffn.0.",
    r"\.ffn\.net\.2\.": ".ffn.2.",
}


class WanWeights:
    """The weights in Wan2.2's folder at `url`, under the names that wamkit stores. Each is read when asked for."""

    def __init__(self, url: str) -> None:
        if storage.exists(storage.join(url, "transformer")):
            url = storage.join(url, "transformer")
        index = storage.join(url, f"{STEM}.safetensors.index.json")
        if storage.exists(index):
            files = sorted(set(storage.read_json(index)["weight_map"].values()))
        elif storage.exists(storage.join(url, f"{STEM}.safetensors")):
            files = [f"{STEM}.safetensors"]
        else:
            raise UserError(f"{url} holds neither a wamkit model nor Wan2.2's {STEM}*.safetensors")
        config = storage.read_json(storage.join(url, "config.json"))
        self.heads = config.get("num_attention_heads") or config.get("num_heads")
        self._files = TensorFiles(storage.join(url, name) for name in files)
        self._names = {PREFIX + _original_name(name): name for name in self._files}
        self.shapes = {ours: self._files.shapes[theirs] for ours, theirs in self._names.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._files[self._names[name]]


def base_model_name(init: str | None, encoders: str) -> str | None:
    """Returns the Wan model that a run descends from, given its `model.init` and the name of its `encoders`."""
    # `lab/model` may be a relative path, so no name but Wan's own is taken for a Hub name.
    if init and re.fullmatch(r"Wan-AI/[\w.-]+", init):
        return init
    return WAN if init and encoders == WAN else None


def _original_name(name: str) -> str:
    for pattern, replacement in FROM_DIFFUSERS.items():
        name = re.sub(pattern, replacement, name)
    return name
