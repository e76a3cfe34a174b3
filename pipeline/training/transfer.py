"""Brings stored tensors to every rank, while each is read only once."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import Tensor

from wamkit.checkpoints.tensors import Shapes
from wamkit.configs.errors import UserError
from wamkit.pipeline.training.ranks import Ranks

AHEAD = 4  # tensors that a rank reads at once


def broadcast_load(read: Callable[[str], Tensor], shapes: Shapes, ranks: Ranks) -> Iterator[Tensor]:
    """Each tensor in order, as float32. If 64 ranks each read a whole checkpoint, they would ask for 4.6 TB."""
    own = list(shapes)[ranks.rank :: ranks.world]
    with ThreadPoolExecutor(AHEAD) as pool:
        reading = [pool.submit(read, name) for name in own[:AHEAD]]
        waiting = iter(own[AHEAD:])
        for number, (name, shape) in enumerate(shapes.items()):
            owner = number % ranks.world
            if owner == ranks.rank:
                tensor = reading.pop(0).result().to(ranks.device, torch.float32)
                if following := next(waiting, None):
                    reading.append(pool.submit(read, following))
                if not tensor.isfinite().all():
                    raise UserError(f"the stored tensor {name} has values that are not finite")
            else:
                tensor = torch.empty(shape, device=ranks.device)
            dist.broadcast(tensor, owner)
            yield tensor
