"""Loads the model and the encoders that a policy is made of."""

import os
from typing import NamedTuple

import torch

from wamkit.checkpoints.folder import DTYPES, ActingPrecision, ModelFolder
from wamkit.configs.errors import UserError
from wamkit.configs.spec import ModelSpec
from wamkit.data_prep.encoders import TINY, load_text_encoder, load_video_encoder
from wamkit.data_prep.encoders.base import TextEncoder, VideoEncoder
from wamkit.pipeline.inference.fp8 import require_acting_fp8
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import load_weights
from wamkit.pipeline.runtime.device import choose_device


class PolicyParts(NamedTuple):
    """The first arguments of `Policy`."""

    spec: ModelSpec
    model: WorldActionModel
    video: VideoEncoder
    text: TextEncoder


def load_parts(
    folder: ModelFolder,
    device: str | torch.device | None,
    text_device: str | torch.device | None,
    precision: ActingPrecision | None,
    video_steps: int | None,
    action_steps: int | None,
    encoders: str | os.PathLike[str] | None,
) -> PolicyParts:
    """Checks the arguments, which are those of `Policy.from_pretrained`, and then loads the weights of `folder`."""
    device = choose_device(device)
    if precision not in (None, *DTYPES, "fp8"):
        raise UserError(f"precision={precision!r} is not fp32, bf16 or fp8")
    if precision == "fp8":
        require_acting_fp8("precision=fp8", device)
        precision = "bf16"  # The policy quantizes a bf16 model.
    dtype = DTYPES[precision or folder.config.precision]
    spec = folder.config.acting_spec(video_steps, action_steps)
    encoder_folder = os.fspath(encoders) if encoders else None
    if encoder_folder and spec.inputs.encoders.name == TINY:
        raise UserError(f"{folder.url} has the built-in tiny encoders, which no folder stands in for; leave it out")
    text_device = choose_device(text_device or device)
    video = load_video_encoder(spec.inputs.encoders, device, encoder_folder)
    text = load_text_encoder(spec.inputs, text_device, encoder_folder)
    model = load_weights(WorldActionModel.on_meta(spec), folder.tensors(), device, dtype, folder.url)
    return PolicyParts(spec, model, video, text)
