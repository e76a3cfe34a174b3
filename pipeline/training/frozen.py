"""The stored side of LoRA and of `model.freeze_video`: the frozen weights, and the adapters' initial values."""

from collections.abc import Callable

import torch
from torch import Tensor

from wamkit.checkpoints.adapter import FrozenBase, write_base
from wamkit.checkpoints.folder import DTYPES
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.factory import model_to_train
from wamkit.pipeline.model.initial import random_weight
from wamkit.pipeline.model.weights import stored_shapes, weight_table


def freeze_base(run_dir: str, spec: ModelSpec, settings: Settings, read: Callable[[str], Tensor]) -> FrozenBase:
    """Stores a run's frozen weights, and returns their record, which also says how to merge any LoRA adapters.

    Args:
        run_dir: The run's folder.
        spec: The architecture, and the sizes of the inputs.
        settings: The run's settings.
        read: Returns the initial weight of a stored name.
    """
    table = weight_table(model_to_train(spec, settings))
    by_name = {weight.name: weight for weight in table}
    factors: dict[str, tuple[str, str]] = {}
    for weight in table:
        if weight.name.endswith(".base_layer.weight"):
            layer = weight.name.removesuffix(".base_layer.weight")
            (shared_a,) = by_name[f"{layer}.lora_A.default.weight"].parts
            b_parts = by_name[f"{layer}.lora_B.default.weight"].parts
            factors |= {part: (shared_a, b) for part, b in zip(weight.parts, b_parts, strict=True)}
    frozen = stored_shapes([weight for weight in table if weight.frozen])
    files, digest = write_base(run_dir, read, frozen, DTYPES[settings.train.weights])
    rank = settings.model.lora_rank
    scale = (settings.model.lora_alpha or rank) / rank if rank else 0
    return FrozenBase(base_files=files, base_hash=digest, scale=scale, factors=factors)


def initial_lora_factor(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Returns the initial value of the LoRA matrix `name`, drawn as peft does but the same on every rank.

    B is zero, so that training begins at the base model.
    """
    return random_weight(name, {name: shape}, seed) if ".lora_A." in name else torch.zeros(shape)
