"""Brings stored tensors to every rank, while each is read only once."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import Tensor

from wamkit.checkpoints.tensors import Shapes
from wamkit.configs.errors import UserError
from wamkit.pipeline.training.ranks import Ranks

READ_AHEAD = 4  # Each rank reads this many tensors at once.


def broadcast_load(read: Callable[[str], Tensor], shapes: Shapes, ranks: Ranks) -> Iterator[Tensor]:
    """Yields each tensor of `shapes` in order, as float32 on this rank's device. All ranks must call it.

    The ranks take turns to `read` a tensor by its name and send it to the others. If 64 ranks each read a whole
    checkpoint, they would ask the store for 4.6 TB.
    """
    own_names = list(shapes)[ranks.rank :: ranks.world]
    with ThreadPoolExecutor(READ_AHEAD) as pool:
        reading = [pool.submit(read, name) for name in own_names[:READ_AHEAD]]
        unread = iter(own_names[READ_AHEAD:])
        for number, (name, shape) in enumerate(shapes.items()):
            owner = number % ranks.world
            if owner == ranks.rank:
                tensor = reading.pop(0).result().to(ranks.device, torch.float32)
                if next_name := next(unread, None):
                    reading.append(pool.submit(read, next_name))
                if not tensor.isfinite().all():
                    raise UserError(f"the stored tensor {name} has values that are not finite")
            else:
                tensor = torch.empty(shape, device=ranks.device)
            dist.broadcast(tensor, owner)
            yield tensor
