"""Brings stored tensors to every rank, while each is read only once."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing

import torch
import torch.distributed as dist
from torch import Tensor

from wamkit.checkpoints.reading import read_ahead
from wamkit.checkpoints.tensors import Shapes
from wamkit.checkpoints.views import is_finite
from wamkit.configs.errors import UserError
from wamkit.pipeline.training.ranks import Ranks


def broadcast_load(read: Callable[[str], Tensor], shapes: Shapes, ranks: Ranks) -> Iterator[Tensor]:
    """Yields each tensor of `shapes` in order, as float32 on this rank's device. All ranks must call it.

    The ranks take turns to `read` a tensor by its name and send it to the others. If 64 ranks each read a whole
    checkpoint, they would ask the store for 4.6 TB.
    """
    owners = _choose_owners(shapes, ranks.world)
    own = {name: shape for name, shape in shapes.items() if owners[name] == ranks.rank}
    with closing(read_ahead(read, own)) as own_tensors:
        for name, shape in shapes.items():
            if name in own:
                tensor = next(own_tensors).to(ranks.device, torch.float32)
                if not is_finite(tensor):
                    raise UserError(f"the stored tensor {name} has values that are not finite")
            else:
                tensor = torch.empty(shape, device=ranks.device)
            dist.broadcast(tensor, owners[name])
            yield tensor


def _choose_owners(shapes: Shapes, world: int) -> dict[str, int]:
    """Gives each tensor to the rank with the least to read so far. Strict turns would give some only the biases."""
    loads = [0] * world
    owners = {}
    for name, shape in shapes.items():
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += math.prod(shape)
    return owners
