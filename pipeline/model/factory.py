"""Builds the model that a run's settings describe. It is on the meta device, so it has shapes but no weights yet."""

from typing import Any

import torch
from torch import Tensor

from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.model import ModelSettings
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.attention_backends import use_attention
from wamkit.pipeline.model.fp8 import train_in_fp8
from wamkit.pipeline.model.network import WorldActionModel

# These are all linear layers of the blocks. The fused q, k and v share one LoRA matrix A.
LORA_TARGETS = ["qkv", "kv", "q", "o", "ffn.0", "ffn.2"]


def model_to_train(spec: ModelSpec, settings: Settings) -> WorldActionModel:
    """Returns the model with the parameters that the run trains: in its precision, less those that it freezes."""
    model = WorldActionModel.on_meta(spec)
    if settings.model.lora_rank:
        _add_lora_adapters(model, settings.model)
    if settings.model.freeze_video:
        # The state encoder is frozen too. It feeds the video expert, and its gradient would have to pass through that.
        model.requires_grad_(False)
        model.action.requires_grad_(True)
    if settings.distills:
        # These read only the context. Frozen, they run once for student, teacher and average, and take no copies.
        model.action.text_embedding.requires_grad_(False)
        model.action.readers.requires_grad_(False)
    return model.to(DTYPES[settings.train.weights])


def build_model(settings: Settings, spec: ModelSpec, device: torch.device | None) -> WorldActionModel:
    """Returns `model_to_train`, with the run's activation checkpointing, attention kernels and FP8 layers.

    Args:
        settings: The run's settings.
        spec: The architecture, and the sizes of the inputs.
        device: Where the model will run. With None, the attention kernels stay PyTorch's own choice.

    Raises:
        UserError: The attention kernels or FP8 cannot run on `device`.
    """
    model = model_to_train(spec, settings)
    for expert in [model.action] if settings.model.freeze_video else model.experts:
        expert.activation_checkpointing = settings.train.activation_checkpointing
    if device:
        use_attention(model, "train.attention", settings.train.attention, device)
    if settings.train.precision == "fp8":
        train_in_fp8(model, device)
    return model


def _add_lora_adapters(model: WorldActionModel, settings: ModelSettings) -> None:
    """Freezes the video expert and gives it adapters. The action expert is still trained in full."""
    from peft import LoraConfig, inject_adapter_in_model  # This import takes seconds.

    alpha = settings.lora_alpha or settings.lora_rank
    config = LoraConfig(r=settings.lora_rank, lora_alpha=alpha, target_modules=LORA_TARGETS)
    with torch.device("meta"):
        inject_adapter_in_model(config, model.video)
    # ZeRO 3 frees a block's weights once its inputs have their gradients, so the inputs must need gradients.
    for embedding in (model.video.patch_embedding, model.video.text_embedding):
        embedding.register_forward_hook(_require_output_grad)


def _require_output_grad(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
    return output.requires_grad_(torch.is_grad_enabled())
