"""One optimizer step, and the figures that all ranks make of it."""

import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import torch

from wamkit.pipeline.data.loader import count_clamped
from wamkit.pipeline.model.batch import Batch, Noise, to_device

if TYPE_CHECKING:
    from wamkit.pipeline.training.engine import Engine


class Report(NamedTuple):
    """What one rank knows after a step. The losses are sums over its samples."""

    samples: float
    loss: float
    loss_video: float
    loss_action: float
    mixed: float  # samples at τ = 1
    loss_video_mixed: float
    grad_norm: float
    data_wait: float
    own_time: float  # the wait and the forward passes, since in a backward pass all ranks wait for the slowest
    memory: float
    clamped_actions: float = 0
    wants_stop: float = 0
    pending_writes: float = 0


def take_step(engine: "Engine", batches: Iterator[tuple[Batch, Noise]], lr: float) -> Report:
    device, accumulation = engine.ranks.device, engine.batching.accumulation
    sums, waited, forwards = torch.zeros(5, dtype=torch.float64, device=device), 0.0, []
    clamped = 0
    for micro_step in range(1, accumulation + 1):
        asked = time.perf_counter()
        batch, noise = next(batches)
        waited += time.perf_counter() - asked
        clamped += count_clamped(batch, engine.spec.scaling)
        batch, noise = to_device(batch, device), to_device(noise, device)
        started = _mark(device)
        losses = engine.forward(batch, noise)
        forwards.append((started, _mark(device)))
        mixed = noise.tau_video == 1
        sums += torch.stack([*losses.values(), mixed, mixed * losses["video"]]).detach().double().sum(1)
        engine.backward(losses["total"].mean(), last=micro_step == accumulation)
    # This waits for the GPU, so the marks can be read. It comes first, so that nothing waits for the update.
    totals = sums.tolist()
    grad_norm = engine.update(lr)
    if device.type == "cuda":
        own_time = sum(start.elapsed_time(end) for start, end in forwards) / 1000
        memory = torch.cuda.max_memory_allocated(device)
    else:
        own_time, memory = sum(end - start for start, end in forwards), psutil.Process().memory_info().rss
    samples = accumulation * engine.batching.micro_batch
    clamped_share = clamped / engine.ranks.tensor  # Tensor-parallel peers have counted the same samples.
    return Report._make([samples, *totals, grad_norm, waited, waited + own_time, memory, clamped_share, 0, 0])


def _mark(device: torch.device) -> Any:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def summarise(reports: list[Report]) -> dict[str, Any]:
    """A step's line of metrics, from every rank's report. Tensor-parallel peers repeat samples, which cancels."""
    total = Report._make(map(sum, zip(*reports, strict=True)))
    slowest = max(range(len(reports)), key=lambda rank: reports[rank].own_time)

    def mean(value: float, count: float) -> float:
        return value / count if count else math.nan

    return {
        "loss": total.loss / total.samples,
        "loss_video": total.loss_video / total.samples,
        "loss_action": total.loss_action / total.samples,
        "grad_norm": reports[0].grad_norm,
        "skipped": not math.isfinite(reports[0].grad_norm),
        "tau1_share": total.mixed / total.samples,
        "loss_video_tau1": mean(total.loss_video_mixed, total.mixed),
        "loss_video_noised": mean(total.loss_video - total.loss_video_mixed, total.samples - total.mixed),
        "clamped_actions": round(total.clamped_actions),
        "data_wait_s": max(report.data_wait for report in reports),
        "slowest_rank": slowest,
        "slowest_rank_s": reports[slowest].own_time,
        "memory_gb": max(report.memory for report in reports) / 1e9,
    }
