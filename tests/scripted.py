"""An openpi server that is not ours, and a benchmark whose simulator can be made to go wrong."""

import ctypes
import os
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
from websockets import ConnectionClosed
from websockets.sync.server import serve

from wamkit.pipeline.evaluation.benchmark import Benchmark, Scene, Simulator
from wamkit.pipeline.inference import wire


@contextmanager
def scripted_server(act, metadata=None):
    def converse(connection):
        with suppress(ConnectionClosed):
            connection.send(wire.pack(metadata or {}))
            for data in connection:
                connection.send(wire.pack({"actions": act(wire.unpack(data))}))

    with serve(converse, "127.0.0.1", 0, compression=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


class Line(Benchmark):
    """Walk from 0 to 15 × (trial + 1), in 25 steps at most. The tasks named in $FAULTS go wrong."""

    name, action_dim, trials, has_paper_protocol = "line", 1, 2, True
    default_tasks = ("walk",)

    def scenes(self):
        return [Scene(task, "flat") for task in ("walk", "raises", "dies", "hangs", "run")]

    def open(self, scene):
        return Walker()


class Walker(Simulator):
    max_steps = 25

    def start(self, episode):
        self.instruction, self.goal, self.place, self.drawn = episode.name, 15 * (episode.trial + 1), 0.0, True
        self.fault = episode.scene.task if episode.scene.task in os.environ.get("FAULTS", "") else None

    def observe(self):
        assert self.drawn
        return {"front": np.zeros((8, 8, 3), np.uint8)}, np.float32([self.place])

    def advance(self, action, render):
        if self.fault == "raises":
            raise OSError("no more contacts")
        if self.fault == "dies":
            ctypes.string_at(0)
        if self.fault == "hangs":
            time.sleep(999)
        self.place, self.drawn = self.place + action[0], render
        return self.place >= self.goal
