"""CUDA's streams on a CPU. Operators run in order, and those that a GPU could run out of order are noted as races."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from weakref import WeakKeyDictionary, finalize

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Stream:
    """An event is a count of each stream's operators that are sure to have ended, so `<=` orders two."""

    def __init__(self, device=None, priority=0):
        self.device, self.ended = device, Counter()

    def record_event(self):
        return self.ended.copy()

    def wait_event(self, event):
        self.ended |= event

    def wait_stream(self, other):
        self.ended |= other.ended


def storages(values):
    return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


class Streams(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.current, self.races = Stream(), []
        self._written, self._used = WeakKeyDictionary(), WeakKeyDictionary()
        self._freed = defaultdict(Stream)  # the uses of memory that each stream may now hand out again
        monkeypatch.setattr(torch.cuda, "Stream", Stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self._on)

    @contextmanager
    def _on(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def run(self, work):
        with self:
            return work().clone()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        read = storages((args, kwargs))
        made, changed = storages(result) - read, storages(result) & read if operator._schema.is_mutable else set()
        if made or changed:  # A view runs no kernel.
            self._check(operator, read, made, changed)
        return result

    def _check(self, operator, read, made, changed):
        stream = self.current
        stream.ended[stream] += 1
        needed = [self._written.get(storage) for storage in read] + [self._used.get(storage) for storage in changed]
        if not all(event <= stream.ended for event in [*needed, made and self._freed[stream].ended] if event):
            self.races.append(operator)
        for storage in read | made:
            self._used.setdefault(storage, Counter())[stream] = stream.ended[stream]
        for storage in made | changed:
            self._written[storage] = stream.record_event()
        for storage in made:
            finalize(storage, self._freed[stream].ended.__ior__, self._used[storage])
