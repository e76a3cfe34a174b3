"""Runs a whole chunk as one CUDA graph, with a graph for each of a few batch sizes. Nothing here is thread-safe."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wamkit.pipeline.inference.action_sampler import ActionSampler, PolicyInputs
from wamkit.pipeline.model.streams import CudaSideStream


class GraphRecorder:
    """Captures CUDA graphs that share their working memory, so a result must be read before another graph runs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pool = torch.cuda.graph_pool_handle()
        # With a separate warm-up stream, cuBLAS makes the capture's workspace in the pool, where it lives as long.
        self._warm_up_stream = torch.cuda.Stream(device)
        self._capture_stream = torch.cuda.Stream(device)
        self.side_stream = CudaSideStream()

    def capture(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that does `work` again, on the same memory, and returns the same tensor each time."""
        with torch.cuda.device(self.device):
            # Compiling and tuning wait for the GPU, which a capture forbids, so they happen in a run before it.
            torch.cuda.synchronize()
            with torch.cuda.stream(self._warm_up_stream):
                work()
            graph = torch.cuda.CUDAGraph()
            # In the default mode, another thread's use of the GPU would spoil the capture.
            with torch.cuda.graph(graph, self._pool, self._capture_stream, capture_error_mode="thread_local"):
                result = work()

        # The graph reads the tensors that `work` holds, so they must live as long as it does.
        def replay(_kept_alive: object = work) -> Tensor:
            with torch.cuda.device(self.device):
                graph.replay()
            return result

        return replay


class _CapturedGraph(NamedTuple):
    replay: Callable[[], Tensor]
    inputs: PolicyInputs  # The graph reads these buffers and the context.
    context: Tensor
    pinned: PolicyInputs  # New inputs reach the GPU through these host buffers.


class ChunkGraphs:
    """The CUDA graphs of `sampler`, which `recorder` captures. `sizes` holds them by batch size."""

    def __init__(self, sampler: ActionSampler, recorder: GraphRecorder) -> None:
        self._sampler = sampler
        self._recorder = recorder
        self.sizes: dict[int, _CapturedGraph] = {}

    @property
    def largest(self) -> int:
        """The largest batch size that has a graph, or 0 before the first capture."""
        return max(self.sizes, default=0)

    def capture(self, example: PolicyInputs, largest: int) -> None:
        """Captures graphs for batches of 1, 2, 4, …, `largest` samples like `example`. Earlier graphs are kept."""
        sizes = {min(1 << power, largest) for power in range(largest.bit_length() + 1)}
        shared_context = self._sampler.empty_context(largest).zero_()
        device = self._sampler.device
        # The largest comes first, since the others then fit in its working memory.
        for size in sorted(sizes - self.sizes.keys(), reverse=True):
            inputs = PolicyInputs(*(tensor.new_zeros(size, *tensor.shape[1:], device=device) for tensor in example))
            pinned = PolicyInputs(*map(_host_buffer_like, inputs))
            context = shared_context[:, :, :size]
            replay = self._recorder.capture(partial(self._act, inputs, context))
            self.sizes[size] = _CapturedGraph(replay, inputs, context, pinned)

    def run(self, inputs: PolicyInputs, text_kvs: Sequence[Tensor]) -> Tensor:
        """Returns the batch's actions on the CPU. It never captures: a batch is split or padded to existing sizes."""
        actions = []
        for start in range(0, len(text_kvs), self.largest):
            part = slice(start, start + self.largest)
            actions.append(self._replay(PolicyInputs(*(tensor[part] for tensor in inputs)), text_kvs[part]))
        return torch.cat(actions)

    def _act(self, inputs: PolicyInputs, context: Tensor) -> Tensor:
        return self._sampler(inputs, context, side_stream=self._recorder.side_stream).actions

    def _replay(self, inputs: PolicyInputs, text_kvs: Sequence[Tensor]) -> Tensor:
        count = len(text_kvs)
        # Spare samples hold what earlier calls left there. That is harmless, since no sample reads another.
        graph = self.sizes[min(size for size in self.sizes if size >= count)]
        self._sampler.fill_context(graph.context, text_kvs)
        for tensor, pinned, buffer in zip(inputs, graph.pinned, graph.inputs, strict=True):
            source = tensor if tensor.is_cuda else pinned[:count].copy_(tensor)
            buffer[:count].copy_(source, non_blocking=True)
        # This is the only wait for the GPU. After it, the next call may write to every buffer.
        return graph.replay()[:count].to("cpu", copy=True)


def _host_buffer_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
