"""A proxy on loopback before the S3 server, which can be told to stall the upload of checkpoints."""

import re
import threading
from contextlib import contextmanager

from wamkit.pipeline.bench.relay import relay


class Gate:
    def __init__(self):
        self.step, self.reached, self._open = None, threading.Event(), threading.Event()

    def hold(self, step):
        """Part of that step's checkpoint will wait until `open`."""
        self.step, self.reached, self._open = step, threading.Event(), threading.Event()

    def open(self):
        self._open.set()

    def let_through(self, data):
        if self.step and re.match(rf"PUT \S*/step-{self.step:08d}/exp_avg_sq-".encode(), data):
            self.reached.set()
            self._open.wait()


@contextmanager
def slow_store(endpoint):
    gate = Gate()
    with relay(endpoint, gate.let_through) as address:
        try:
            yield address, gate
        finally:
            gate.open()
