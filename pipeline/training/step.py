"""One optimizer step, and the metrics that all ranks together make of it."""

import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil
import torch

from wamkit.pipeline.data.loader import count_clamped
from wamkit.pipeline.model.batch import Batch, Noise, to_device
from wamkit.pipeline.training.metrics import loss_key
from wamkit.pipeline.training.ranks import Ranks

if TYPE_CHECKING:
    from wamkit.pipeline.training.engine import Engine


class StepReport(NamedTuple):
    """What one rank knows after a step. All fields after the first are numbers, so that one tensor can carry them."""

    losses: dict[str, float]  # each of the objective's losses, summed over this rank's samples
    samples: float
    tau1_samples: float  # those that τ-mixing put at τ = 1
    tau1_video_loss: float  # the sum of their video losses
    grad_norm: float
    data_wait: float  # in seconds
    own_time: float  # the wait and the forward passes; in a backward pass, all ranks wait for the slowest
    memory: float  # in bytes
    clamped_actions: float = 0
    wants_stop: float = 0
    pending_writes: float = 0


def take_step(engine: "Engine", batches: Iterator[tuple[Batch, Noise]], lr: float) -> StepReport:
    """Runs the micro-batches of one step, updates the weights at the rate `lr`, and returns this rank's report."""
    device = engine.ranks.device
    accumulation = engine.batching.accumulation
    sums = None
    data_wait = 0.0
    clamped = 0
    forward_spans = []
    for micro_step in range(1, accumulation + 1):
        asked = time.perf_counter()
        batch, noise = next(batches)
        data_wait += time.perf_counter() - asked
        clamped += count_clamped(batch, engine.spec.of_robot(0).scaling)
        batch, noise = to_device(batch, device), to_device(noise, device)

        started = _timestamp(device)
        losses = engine.forward(batch, noise)
        forward_spans.append((started, _timestamp(device)))
        at_tau1 = noise.tau_video == 1
        per_sample = torch.stack([*losses.values(), at_tau1, at_tau1 * losses.get("video", 0)])
        micro_sums = per_sample.detach().double().sum(1)
        sums = micro_sums if sums is None else sums + micro_sums
        engine.backward(losses["total"].mean(), last=micro_step == accumulation)

    assert sums is not None
    # This waits for the GPU, so the timestamps can be read. It comes first, so that nothing waits for the update.
    *loss_sums, tau1_samples, tau1_video_loss = sums.tolist()
    grad_norm = engine.update(lr)
    return StepReport(
        losses=dict(zip(losses, loss_sums, strict=True)),
        samples=accumulation * engine.batching.micro_batch,
        tau1_samples=tau1_samples,
        tau1_video_loss=tau1_video_loss,
        grad_norm=grad_norm,
        data_wait=data_wait,
        own_time=data_wait + sum(_seconds_between(*span) for span in forward_spans),
        memory=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss,
        clamped_actions=clamped / engine.ranks.tensor_size,  # Tensor-parallel peers have counted the same samples.
    )


def _timestamp(device: torch.device) -> Any:
    """Returns the present time on a CPU, and on a GPU an event, which does not wait for it."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds_between(start: Any, end: Any) -> float:
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1000


def gather_reports(report: StepReport, ranks: Ranks) -> list[StepReport]:
    """Returns the `report` of every rank, in the order of the ranks. All ranks must call it."""
    losses, *numbers = report
    count = len(losses)
    rows = ranks.gather([*losses.values(), *numbers]).tolist()
    return [StepReport(dict(zip(losses, row[:count], strict=True)), *row[count:]) for row in rows]


def step_metrics(reports: list[StepReport]) -> dict[str, Any]:
    """Returns a step's metrics, from every rank's report. Tensor-parallel peers repeat samples, which cancels."""
    samples = sum(report.samples for report in reports)
    tau1_samples = sum(report.tau1_samples for report in reports)
    loss_sums = {name: sum(report.losses[name] for report in reports) for name in reports[0].losses}
    slowest = max(range(len(reports)), key=lambda rank: reports[rank].own_time)

    metrics: dict[str, Any] = {loss_key(name): loss_sum / samples for name, loss_sum in loss_sums.items()}
    metrics["grad_norm"] = reports[0].grad_norm
    metrics["skipped"] = not math.isfinite(reports[0].grad_norm)
    metrics["tau1_share"] = tau1_samples / samples
    if "video" in loss_sums:
        tau1_video_loss = sum(report.tau1_video_loss for report in reports)
        metrics["loss_video_tau1"] = _mean(tau1_video_loss, tau1_samples)
        metrics["loss_video_noised"] = _mean(loss_sums["video"] - tau1_video_loss, samples - tau1_samples)
    return metrics | {
        "clamped_actions": round(sum(report.clamped_actions for report in reports)),
        "data_wait_s": max(report.data_wait for report in reports),
        "slowest_rank": slowest,
        "slowest_rank_s": reports[slowest].own_time,
        "memory_gb": max(report.memory for report in reports) / 1e9,
    }


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan
