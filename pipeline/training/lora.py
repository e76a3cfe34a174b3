"""LoRA on the video expert, through peft. The action expert is trained in full."""

from collections.abc import Callable

import torch
from torch import Tensor

from wamkit.checkpoints.adapter import LoraAdapter, write_base
from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.attention_backends import use_attention
from wamkit.pipeline.model.fp8 import train_in_fp8
from wamkit.pipeline.model.initial import random_weight
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import stored_shapes, weight_table

# Every linear layer of the blocks. The fused q, k and v share one A.
TARGETS = ["qkv", "kv", "q", "o", "ffn.0", "ffn.2"]


def model_to_train(spec: ModelSpec, settings: Settings) -> WorldActionModel:
    """On the meta device, with its adapters if it has any."""
    model = WorldActionModel.on_meta(spec)
    if rank := settings.model.lora_rank:
        from peft import LoraConfig, inject_adapter_in_model  # takes seconds

        config = LoraConfig(r=rank, lora_alpha=settings.model.lora_alpha or rank, target_modules=TARGETS)
        with torch.device("meta"):
            inject_adapter_in_model(config, model.video)
        # ZeRO 3 lets a block's weights go once its inputs have their gradients, so these must have some.
        for embedding in (model.video.patch_embedding, model.video.text_embedding):
            embedding.register_forward_hook(lambda _, __, output: output.requires_grad_(torch.is_grad_enabled()))
    return model.to(DTYPES[settings.train.weights])


def build_model(settings: Settings, spec: ModelSpec, device: torch.device | None) -> WorldActionModel:
    """Set up to train on that device, before it has weights."""
    model = model_to_train(spec, settings)
    model.video.recompute = model.action.recompute = settings.train.activation_checkpointing
    if device:
        use_attention(model, "train.attention", settings.train.attention, device)
    if settings.train.precision == "fp8":
        train_in_fp8(model, device)
    return model


def freeze_base(run_dir: str, spec: ModelSpec, settings: Settings, read: Callable[[str], Tensor]) -> LoraAdapter:
    """Stores the frozen weights, and says how to merge the adapters into them."""
    table = weight_table(model_to_train(spec, settings))
    by_name = {weight.name: weight for weight in table}
    factors: dict[str, tuple[str, str]] = {}
    for weight in table:
        if (layer := weight.name.removesuffix(".base_layer.weight")) != weight.name:
            a, b = (by_name[f"{layer}.lora_{factor}.default.weight"].parts for factor in "AB")
            factors |= {part: (a[0], own) for part, own in zip(weight.parts, b, strict=True)}
    frozen = stored_shapes([weight for weight in table if weight.frozen])
    files, digest = write_base(run_dir, read, frozen, DTYPES[settings.train.weights])
    rank = settings.model.lora_rank
    return LoraAdapter(
        base_files=files, base_hash=digest, scale=(settings.model.lora_alpha or rank) / rank, factors=factors
    )


def start_of_factor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """peft's own start, but the same on every rank: B is zero, so that training begins at the base."""
    return random_weight(name, {name: shape}, seed) if ".lora_A." in name else torch.zeros(shape)
