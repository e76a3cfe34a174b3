"""In place of NCCL: a process group whose peers do not exist, and which counts what a ring would send to them."""

from collections import Counter

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

BACKEND = "stand_in"

sent = Counter()  # bytes, by collective


class NullGroup(dist.ProcessGroup):
    """A collective that is not listed here fails, so none goes uncounted."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def getBackendName(self):
        return BACKEND

    def _set_group_name(self, name):
        self._name = name  # Compiled code finds a group by this, which PyTorch would keep in a real group's backends.

    @property
    def group_name(self):
        return self._name

    def _send(self, name, tensors, rings=1):
        # A ring passes on all but one's own part. An all-reduce is a reduce-scatter and then an all-gather.
        sent[name] += rings * (1 - 1 / self.size()) * sum(tensor.nbytes for tensor in tensors)
        future = torch.futures.Future()
        future.set_result(tensors)
        return _create_work_from_future(future)

    def barrier(self, opts=None):
        return self._send("barrier", [])

    def broadcast(self, tensors, opts=None):
        return self._send("broadcast", tensors)

    def reduce(self, tensors, opts=None):
        return self._send("reduce", tensors)

    def allreduce(self, tensors, opts=None):
        return self._send("all_reduce", tensors, rings=2)

    def allgather(self, wholes, parts, opts=None):
        return self._send("all_gather", wholes[0])

    def _allgather_base(self, whole, part, opts=None):
        return self._send("all_gather", [whole])

    def _reduce_scatter_base(self, part, whole, opts=None):
        return self._send("reduce_scatter", [whole])


def install():
    dist.Backend.register_backend(BACKEND, NullGroup, devices=["cpu", "cuda"])
    real_start = dist.init_process_group

    def start(backend=None, init_method=None, timeout=None, world_size=-1, rank=-1, **options):
        if backend != "nccl":
            return real_start(backend, init_method, timeout, world_size, rank, **options)
        return real_start(BACKEND, None, timeout, world_size, rank, store=dist.HashStore())

    dist.init_process_group = start
