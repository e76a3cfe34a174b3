"""Finds operators that a GPU could run in either order although they use the same memory.

PyTorch's sanitizer keeps the order of streams. Its own check goes by each view's first byte and forgets freed memory,
so it would miss slices of one buffer, and memory that the allocator hands out again.
"""

import weakref
from collections import defaultdict
from itertools import product
from typing import NamedTuple

import torch
from torch.cuda._sanitizer import CUDASanitizerDispatchMode
from torch.utils._pytree import tree_leaves


class Moment(NamedTuple):
    stream: int
    operator: int  # its number
    after: dict[int, int]  # the last operator of each stream that is sure to have ended

    def follows(self, other):
        return self.after.get(other.stream, -1) >= other.operator


def spans(values):
    """The first and last address of each GPU tensor's storage."""
    storages = [value.untyped_storage() for value in tree_leaves(values) if torch.is_tensor(value) and value.is_cuda]
    return {(storage.data_ptr(), storage.data_ptr() + storage.nbytes() - 1) for storage in storages if storage.nbytes()}


class Races(CUDASanitizerDispatchMode):
    def __init__(self):
        super().__init__()
        self.found, self._count = [], 0
        self._uses = defaultdict(dict)  # for each stream, the last Moment by span and whether it was written

    def now(self):
        stream, syncs = torch.cuda.current_stream().cuda_stream, self.event_handler.syncs
        syncs.update_seq_num(stream, self._count)
        return Moment(stream, self._count, dict(syncs.current_sync_states[stream]))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.record_stream.default:
            self._excuse_once_freed(*args)
            return result
        read = spans((args, kwargs))
        written = spans(result) if operator._schema.is_mutable else spans(result) - read
        if written:  # A view runs no kernel.
            self._count += 1
            now = self.now()
            for span in read | written:
                if self._clashes(span, span in written, now):
                    self.found.append(operator)
                self._uses[now.stream][span, span in written] = now
        return result

    def _excuse_once_freed(self, tensor, stream):
        """The allocator hands out such memory again only after that stream has finished with it."""
        handle = torch.cuda.Stream(stream_id=stream.stream_id, device_index=0, device_type=stream.device_type)
        for key in product(spans(tensor), [False, True]):
            weakref.finalize(tensor.untyped_storage(), self._uses[handle.cuda_stream].pop, key, None)

    def _clashes(self, span, is_write, now):
        return any(
            (is_write or was_write) and span[0] <= other[1] and other[0] <= span[1] and not now.follows(then)
            for stream, uses in self._uses.items()
            if stream != now.stream
            for (other, was_write), then in list(uses.items())
        )
