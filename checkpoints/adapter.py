"""A LoRA run's frozen weights. They are stored once, in `base` beside the checkpoints, and merged on export."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from wamkit.checkpoints.tensors import Shapes, TensorFiles, group_names, write_tensors
from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.system import storage

FILE_VALUES = 250_000_000


class LoraAdapter(Frozen):
    base_files: list[str]
    base_hash: str
    scale: float
    factors: dict[str, tuple[str, str]]  # a frozen weight, and the A and B for which it gains scale · B·A

    def base(self, run_dir: str) -> TensorFiles:
        tensors = TensorFiles(storage.join(run_dir, "base", name) for name in self.base_files)
        if _hash(tensors) != self.base_hash:
            raise UserError(f"{run_dir}/base is not the model that this adapter was trained on; restore that folder")
        return tensors


def write_base(
    run_dir: str, read: Callable[[str], Tensor], shapes: Shapes, dtype: torch.dtype
) -> tuple[list[str], str]:
    """The files' names, and their hash. With its own copy, a run cannot meet another base than the one it began on."""
    groups = group_names(shapes, FILE_VALUES)
    files = [f"base-{number:05d}.safetensors" for number in range(len(groups))]
    urls = [storage.join(run_dir, "base", file) for file in files]
    for url, names in zip(urls, groups, strict=True):
        write_tensors(url, {name: read(name).to(dtype) for name in names})
    return files, _hash(TensorFiles(urls))


def _hash(tensors: TensorFiles) -> str:
    return hashlib.sha256(json.dumps(tensors.checksums, sort_keys=True).encode()).hexdigest()


class Merged(Mapping[str, Tensor]):
    """The weights of a plain model, each made when it is asked for."""

    def __init__(self, adapter: LoraAdapter, base: TensorFiles, trained: TensorFiles) -> None:
        self._adapter, self._base, self._trained = adapter, base, trained
        self.checksums = base.checksums | trained.checksums
        factors = {name for pair in adapter.factors.values() for name in pair}
        self.shapes = base.shapes | {name: shape for name, shape in trained.shapes.items() if name not in factors}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._adapter.factors:
            return self._base[name] if name in self._base else self._trained[name]
        a, b = (self._trained[factor] for factor in self._adapter.factors[name])
        return self._base[name].float().addmm_(b, a, alpha=self._adapter.scale)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
