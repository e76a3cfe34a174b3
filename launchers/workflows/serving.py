"""Serves a model over openpi's WebSocket protocol: to robots, or to the simulators of an evaluation."""

import gc
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from wamkit.client.connection import API_KEY
from wamkit.configs.serve import ServeSettings
from wamkit.configs.system.machine import usable_cores
from wamkit.launchers.workflows.model_source import ModelSource
from wamkit.pipeline.evaluation.benchmark import Benchmark


def serve(model: ModelSource, settings: ServeSettings) -> None:
    """Serves `model` until Ctrl-C or SIGTERM. It prints the address once the model is warm."""
    from wamkit.pipeline.inference.server import Server

    server = Server(model.folder.spec, settings, os.environ.get(API_KEY))
    server.metadata |= model.identity() | {"acting_options": model.acting_options()}
    with server.running(model.load()), suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print(f"Serving at {server.url}", flush=True)
        # A closed connection keeps its last message until a full collection, which Python seldom makes.
        # Without torch's objects to walk, a collection is too short to stall a robot.
        gc.freeze()
        while True:
            time.sleep(0.5)
            gc.collect()


@contextmanager
def serving_privately(model: ModelSource, benchmark: Benchmark, workers: int) -> Iterator[tuple[str, str | None]]:
    """Yields the address and API key at which `workers` simulators of `benchmark` reach `model`."""
    if model.is_server:
        yield model.url, None
        return
    import torch

    from wamkit.pipeline.inference.server import Server

    spec = model.folder.spec
    benchmark.require_actions(spec.inputs.action_dim, "this model")
    api_key = secrets.token_hex()  # Other users of this machine can reach loopback.
    server = Server(spec, ServeSettings(port=0, preset=benchmark.preset, max_batch=workers, max_clients=999), api_key)
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, usable_cores() - workers))  # Idle threads would spin on the simulators' cores.
    try:
        with server.running(model.load()):
            yield server.url, api_key
    finally:
        torch.set_num_threads(threads)
