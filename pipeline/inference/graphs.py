"""The whole chunk as one CUDA graph, for each of a few batch sizes. It is for one thread at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wamkit.pipeline.inference.action_sampler import ActionSampler, PolicyInputs
from wamkit.pipeline.model.streams import CudaSideStream

Work = Callable[[], Tensor]


class Recorder:
    """Captures graphs that share their working memory, so a result must be read before another graph runs."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._pool = device, torch.cuda.graph_pool_handle()
        # Two streams, so that cuBLAS's workspace for the captured one is made in the pool and lives as long.
        self._rehearsing, self._capturing = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self.lane = CudaSideStream()

    def capture(self, work: Work) -> Work:
        """A function that does `work` again, on the same memory, and returns the same tensor."""
        with torch.cuda.device(self.device):
            # Compiling and tuning wait for the GPU, which a capture forbids: they happen here.
            torch.cuda.synchronize()
            with torch.cuda.stream(self._rehearsing):
                work()
            graph = torch.cuda.CUDAGraph()
            # By default, another thread's use of the GPU would spoil the capture.
            with torch.cuda.graph(graph, self._pool, self._capturing, capture_error_mode="thread_local"):
                result = work()

        # The graph reads the tensors that `work` holds, so they must live as long.
        def replay(_kept: Work = work) -> Tensor:
            with torch.cuda.device(self.device):
                graph.replay()
            return result

        return replay


class Captured(NamedTuple):
    replay: Work
    given: PolicyInputs  # this and the context are what the graph reads
    context: Tensor
    pinned: PolicyInputs


class Graphs:
    def __init__(self, chunk: ActionSampler, recorder: Recorder) -> None:
        self._chunk, self._recorder = chunk, recorder
        self.sizes: dict[int, Captured] = {}

    @property
    def largest(self) -> int:
        return max(self.sizes, default=0)

    def capture(self, example: PolicyInputs, largest: int) -> None:
        """For batches of 1, 2, 4, …, `largest` samples like those of `example`. Graphs made before are kept."""
        chunk = self._chunk
        sizes = {min(1 << power, largest) for power in range(largest.bit_length() + 1)}
        context = chunk.empty_context(largest).zero_()
        # The largest first, since the others then fit in its working memory.
        for size in sorted(sizes - self.sizes.keys(), reverse=True):
            given = PolicyInputs(*(part.new_zeros(size, *part.shape[1:], device=chunk.device) for part in example))
            pinned = PolicyInputs(*(torch.empty_like(part, device="cpu", pin_memory=part.is_cuda) for part in given))
            work = partial(self._act, given, context[:, :, :size])
            self.sizes[size] = Captured(self._recorder.capture(work), given, context[:, :, :size], pinned)

    def _act(self, given: PolicyInputs, context: Tensor) -> Tensor:
        return self._chunk(given, context, lane=self._recorder.lane).actions

    def run(self, given: PolicyInputs, texts: Sequence[Tensor]) -> Tensor:
        """The actions, on the CPU. It never captures: a batch is cut or filled to the sizes that there are."""
        parts = (slice(start, start + self.largest) for start in range(0, len(texts), self.largest))
        return torch.cat(
            [self._replay(PolicyInputs(*(tensor[part] for tensor in given)), texts[part]) for part in parts]
        )

    def _replay(self, given: PolicyInputs, texts: Sequence[Tensor]) -> Tensor:
        count = len(texts)
        # Spare samples hold what earlier calls left there, and no sample reads another.
        graph = self.sizes[min(size for size in self.sizes if size >= count)]
        self._chunk.spread(texts, graph.context)
        for new, pinned, place in zip(given, graph.pinned, graph.given, strict=True):
            place[:count].copy_(new if new.is_cuda else pinned[:count].copy_(new), non_blocking=True)
        # The only wait for the GPU. After it, the next call may write to every buffer.
        return graph.replay()[:count].to("cpu", copy=True)
