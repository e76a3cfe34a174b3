"""A run's frozen weights. They are stored once, in `base` beside the checkpoints, and merged on export."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing

import torch
from torch import Tensor

from wamkit.checkpoints.reading import read_ahead
from wamkit.checkpoints.tensors import Shapes, TensorFiles, group_names, write_tensors
from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.system import storage

FILE_VALUES = 250_000_000


class FrozenBase(Frozen):
    """What a run records of its frozen weights, and of how any LoRA adapters are merged into them."""

    base_files: list[str]
    base_hash: str
    scale: float
    factors: dict[str, tuple[str, str]]  # by frozen weight, the names of A and B; merging adds scale · B·A

    def base(self, run_dir: str) -> TensorFiles:
        """Returns the frozen weights in `run_dir`, after checking that the run was trained on them."""
        tensors = TensorFiles(storage.join(run_dir, "base", name) for name in self.base_files)
        if _hash(tensors) != self.base_hash:
            raise UserError(f"{run_dir}/base is not the model that this run was trained on; restore that folder")
        return tensors


class TeacherIdentity(Frozen):
    """The model that another was distilled from. It is published, so it holds no path or bucket name."""

    model_id: str
    weights_hash: str
    action_steps: int
    hub_name: str | None = None


class StoredTeacher(Frozen):
    """What a distillation records of its teacher."""

    identity: TeacherIdentity
    weights: FrozenBase  # the teacher's values of the weights that the student trains


def write_base(
    run_dir: str, read: Callable[[str], Tensor], shapes: Shapes, dtype: torch.dtype, stem: str = "base"
) -> tuple[list[str], str]:
    """Copies the frozen weights into a run's folder, so that the run keeps the base that it began on.

    Args:
        run_dir: The run's folder.
        read: Returns a weight, given its name.
        shapes: The names and shapes of the weights to copy.
        dtype: The type to store them in.
        stem: What the files' names begin with.

    Returns:
        The names of the files, and a hash of their content.
    """
    groups = group_names(shapes, FILE_VALUES)
    files = [f"{stem}-{number:05d}.safetensors" for number in range(len(groups))]
    urls = [storage.join(run_dir, "base", file) for file in files]
    with closing(read_ahead(lambda name: read(name).to(dtype), shapes)) as values:
        for url, names in zip(urls, groups, strict=True):
            write_tensors(url, {name: next(values) for name in names})
    return files, _hash(TensorFiles(urls))


def _hash(tensors: TensorFiles) -> str:
    return hashlib.sha256(json.dumps(tensors.checksums, sort_keys=True).encode()).hexdigest()


class MergedWeights(Mapping[str, Tensor]):
    """The base weights with the adapters merged in, as a plain model has them. Each is computed when it is read."""

    def __init__(self, adapter: FrozenBase, base: TensorFiles, trained: TensorFiles) -> None:
        self._adapter = adapter
        self._base = base
        self._trained = trained
        self.checksums = base.checksums | trained.checksums
        factors = {name for pair in adapter.factors.values() for name in pair}
        self.shapes = base.shapes | {name: shape for name, shape in trained.shapes.items() if name not in factors}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._adapter.factors:
            return self._base[name] if name in self._base else self._trained[name]
        lora_a, lora_b = (self._trained[factor] for factor in self._adapter.factors[name])
        return self._base[name].float().addmm_(lora_b, lora_a, alpha=self._adapter.scale)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)
