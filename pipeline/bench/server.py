"""Measures the time that `wam serve` adds to `Policy.act`, with client and server in separate processes."""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from typing import Any

import numpy as np

from wamkit.configs.keys import parse_overrides
from wamkit.configs.load import load_settings
from wamkit.configs.model import SIZES
from wamkit.configs.serve import ServeSettings
from wamkit.pipeline.bench.measure import (
    Figures,
    device_name,
    peak_memory,
    positive,
    reset_peak_memory,
    rounded,
    suggest_smaller_batch,
    summarize_ms,
)
from wamkit.pipeline.bench.shapes import add_settings, random_observation, random_policy, read_settings, refuse_settings
from wamkit.pipeline.inference.client import RemotePolicy
from wamkit.pipeline.inference.observation import Observation, PreparedObservation
from wamkit.pipeline.inference.policy import Policy
from wamkit.pipeline.inference.server import Server
from wamkit.pipeline.runtime.device import choose_device

WARM_UP_REQUESTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    add_settings(parser)
    parser.add_argument("--requests", type=positive, default=300, metavar="N", help="to time (default: 300)")
    parser.add_argument(
        "--real-size", action="store_true", help="serve the model of --config, not a tiny one behind its cameras"
    )


@suggest_smaller_batch
def run(args: argparse.Namespace) -> Figures:
    """Returns the times of a round trip, of the policy within it, and of their difference."""
    tiny = load_settings("tiny").model
    tiny_overrides = [f"model.{name}={getattr(tiny, name)}" for name in SIZES]
    tiny_overrides += ["prepare.encoders=tiny", "train.precision=fp32", "launch.device=cpu"]
    settings, spec = read_settings(args, *([] if args.real_size else tiny_overrides))
    if not args.real_size:
        replaced = parse_overrides([word for word in tiny_overrides if word not in args.overrides])
        refuse_settings(args, tuple(replaced), "without --real-size, a tiny float32 model runs on a CPU")
    device = choose_device(settings.launch.device)
    policy = random_policy(settings, spec, device)
    act_seconds = _time_acting(policy)
    images, state, prompt, *_ = random_observation(spec)
    reset_peak_memory(device)
    server = Server(spec, ServeSettings(port=0, max_batch=1))
    with server.running(policy), ProcessPoolExecutor(1, get_context("spawn")) as client:
        message = {"images": images, "state": state, "prompt": prompt}
        trip_seconds = client.submit(_round_trips, server.url, message, WARM_UP_REQUESTS + args.requests).result()
    trips = np.array(trip_seconds[-args.requests :])
    model = np.array(act_seconds[-args.requests :])
    return {
        "device": device_name(device),
        "requests": args.requests,
        "round_trip_ms": summarize_ms(trips),
        "policy_ms": summarize_ms(model),
        "added_ms": summarize_ms(trips - model),
        "share_of_floor": rounded(float(np.median(model) / np.median(trips))),
    } | peak_memory(device)


def _time_acting(policy: Policy) -> list[float]:
    """Returns a list that gets each request's time in the policy, so that the policy's jitter can be left out."""
    prepare = policy.prepare
    run_batch = policy.run
    seconds = []

    def timed_prepare(observation: Observation) -> PreparedObservation:
        seconds.append(time.perf_counter())
        return prepare(observation)

    def timed_run(requests: Sequence[PreparedObservation]) -> np.ndarray:
        actions = run_batch(requests)
        seconds[-1] = time.perf_counter() - seconds[-1]
        return actions

    policy.prepare, policy.run = timed_prepare, timed_run  # type: ignore[method-assign]
    return seconds


def _round_trips(url: str, message: dict[str, Any], count: int) -> list[float]:
    seconds = []
    with closing(RemotePolicy(url)) as remote:
        for _ in range(count):
            start = time.perf_counter()
            remote.infer(message)
            seconds.append(time.perf_counter() - start)
    return seconds
