"""Runs a whole chunk as one CUDA graph, with a graph for each of a few batch sizes. Nothing here is thread-safe."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wamkit.pipeline.inference.action_sampler import ActionSampler, PolicyInputs
from wamkit.pipeline.inference.fast_paths import FUSED_ACTION, FUSED_VIDEO, SECOND_STREAM, Trial, choose_fast_paths
from wamkit.pipeline.model.flow import prefix_mask
from wamkit.pipeline.model.streams import NO_SIDE_STREAM, CudaSideStream, SideStream

TIMED_REPLAYS = 5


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
            capturing = torch.cuda.graph(graph, self._pool, self._capture_stream, capture_error_mode="thread_local")
            with torch.cuda.stream(self._capture_stream), capturing:  # A failed capture would not leave its stream.
                result = work()

        # The graph reads the tensors that `work` holds, so they must live as long as it does.
        def replay(_kept_alive: object = work) -> Tensor:
            with torch.cuda.device(self.device):
                graph.replay()
            return result

        return replay

    def milliseconds(self, replay: Callable[[], Tensor]) -> float:
        """Returns the GPU's time for one `replay`. It is the least of several, since other work only adds to it."""
        with torch.cuda.device(self.device):
            events = [torch.cuda.Event(enable_timing=True) for _ in range(TIMED_REPLAYS + 1)]
            for event in events:
                replay()
                event.record()
            events[-1].synchronize()
        return min(start.elapsed_time(end) for start, end in pairwise(events))


class _CapturedGraph(NamedTuple):
    replay: Callable[[], Tensor]
    inputs: PolicyInputs  # The graph reads these buffers and the context.
    context: Tensor
    pinned: PolicyInputs  # New inputs reach the GPU through these host buffers.
    fast_paths: list[str]


class ChunkGraphs:
    """The CUDA graphs of a sampler.

    Args:
        sampler: The computation of a chunk.
        recorder: Captures and times the graphs.
        offered: The fast paths to try for each batch size, as in `choose_fast_paths`.
        tolerance: How far a fast path may change the actions, as there.

    Attributes:
        sizes: The graphs, by batch size.
    """

    def __init__(
        self, sampler: ActionSampler, recorder: GraphRecorder, offered: Sequence[str] = (), tolerance: float = 0
    ) -> None:
        self._sampler = sampler
        self._recorder = recorder
        self._offered = offered
        self._tolerance = tolerance
        self._last_trial: Callable[[], Tensor] | None = None
        self.sizes: dict[int, _CapturedGraph] = {}

    @property
    def largest(self) -> int:
        """The largest batch size that has a graph, or 0 before the first capture."""
        return max(self.sizes, default=0)

    def capture(self, example: PolicyInputs, largest: int, wins: dict[str, dict[str, bool]]) -> None:
        """Captures graphs for batches of 1, 2, 4, …, `largest` samples like `example`. Earlier graphs are kept.

        `wins` holds that argument of `choose_fast_paths` for each batch size, which is given as text.
        """
        sizes = {min(1 << power, largest) for power in range(largest.bit_length() + 1)}
        # The trials need inputs on which a wrong kernel would show.
        generator = torch.Generator(self._sampler.device).manual_seed(0)
        shared_context = self._sampler.empty_context(largest).normal_(generator=generator)
        # The largest comes first, since the others then fit in its working memory.
        for size in sorted(sizes - self.sizes.keys(), reverse=True):
            inputs = example.map(partial(_random_like, size=size, generator=generator))
            if inputs.is_prefix is not None:  # The first sample has the longest delay, and the others shorter ones.
                delays = np.linspace(self._sampler.model.architecture.max_delay, 0, size, dtype=int)
                inputs.is_prefix.copy_(prefix_mask(delays, self._sampler.horizon))
            pinned = inputs.map(_host_buffer_like)
            context = shared_context[:, :, :size]
            try_paths = partial(self._try, inputs, context)
            paths = choose_fast_paths(self._offered, try_paths, self._tolerance, wins.setdefault(str(size), {}))
            self.sizes[size] = _CapturedGraph(self._record(inputs, context, paths), inputs, context, pinned, paths)

    def run(self, inputs: PolicyInputs, text_kvs: Sequence[Tensor]) -> Tensor:
        """Returns the batch's actions on the CPU. It never captures: a batch is split or padded to existing sizes."""
        actions = []
        for start in range(0, len(text_kvs), self.largest):
            part = slice(start, start + self.largest)
            actions.append(self._replay(inputs.map(itemgetter(part)), text_kvs[part]))
        return torch.cat(actions)

    def _try(self, inputs: PolicyInputs, context: Tensor, paths: list[str]) -> Trial:
        # The allocator ends a pool with its last graph, so the trial before this one must outlive the capture.
        self._last_trial = replay = self._record(inputs, context, paths)

        def movement() -> Tensor:
            moved = (replay() - inputs.action_noise).cpu()
            # A prefix never moves, and would only shrink the distance that the tolerance is a share of.
            return moved if inputs.is_prefix is None else moved[~inputs.is_prefix.cpu()]

        # A kernel that ran too early would read what the last replay left, so that one gets other inputs.
        _invert(inputs)
        replay()
        _invert(inputs)
        first = movement()
        ms = self._recorder.milliseconds(replay)
        return Trial(first, torch.equal(first, movement()), ms)

    def _record(self, inputs: PolicyInputs, context: Tensor, paths: list[str]) -> Callable[[], Tensor]:
        self._sampler.use_fused_layers(len(inputs.state), video=FUSED_VIDEO in paths, action=FUSED_ACTION in paths)
        side_stream = self._recorder.side_stream if SECOND_STREAM in paths else NO_SIDE_STREAM
        return self._recorder.capture(partial(self._act, inputs, context, side_stream))

    def _act(self, inputs: PolicyInputs, context: Tensor, side_stream: SideStream) -> Tensor:
        return self._sampler(inputs, context, side_stream=side_stream).actions

    def _replay(self, inputs: PolicyInputs, text_kvs: Sequence[Tensor]) -> Tensor:
        count = len(text_kvs)
        # Spare samples hold what earlier calls left there. That is harmless, since no sample reads another.
        graph = self.sizes[min(size for size in self.sizes if size >= count)]
        self._sampler.fill_context(graph.context, text_kvs)
        for tensor, pinned, buffer in zip(
            inputs.tensors(), graph.pinned.tensors(), graph.inputs.tensors(), strict=True
        ):
            source = tensor if tensor.is_cuda else pinned[:count].copy_(tensor)
            buffer[:count].copy_(source, non_blocking=True)
        # This is the only wait for the GPU. After it, the next call may write to every buffer.
        return graph.replay()[:count].to("cpu", copy=True)


def _random_like(example: Tensor, size: int, generator: torch.Generator) -> Tensor:
    tensor = example.new_empty(size, *example.shape[1:], device=generator.device)
    return tensor.normal_(generator=generator) if tensor.is_floating_point() else tensor.random_(generator=generator)


def _invert(inputs: PolicyInputs) -> None:
    """Changes all `inputs` in place. A second call restores them."""
    for tensor in inputs.tensors():
        tensor.neg_() if tensor.is_floating_point() else tensor.bitwise_not_()


def _host_buffer_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
