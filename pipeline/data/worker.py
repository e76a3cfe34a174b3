"""Runs a loader in a process of its own. This file holds both ends of the socket between it and the trainer.

The process is a new interpreter, since neither s3fs nor CUDA survives a fork. torch's DataLoader is not used, because
its workers die of the signal that asks the trainer to save, and a killed job leaves their shared memory behind.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import cast

import torch
from torch import Tensor

from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system.processes import describe_exit, exit_with_parent
from wamkit.configs.system.signals import STOP_SIGNALS
from wamkit.pipeline.data.loader import BatchLoader, LoaderSpec, PendingBatch
from wamkit.pipeline.model.batch import Batch, Conditions, Noise

ALIGN = 64  # Each tensor of a batch starts at a multiple of this many bytes.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # Otherwise glibc returns each batch's memory to the kernel, and the next one has to fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "1",  # Otherwise glibc would keep that much for each thread.
}


class LoaderProcess:
    """The trainer's handle on one loader process.

    First `send` it a `LoaderSpec`. After that, it answers each range of sample numbers with one batch, in order.

    Args:
        pin: Whether batches are received into pinned memory.
    """

    def __init__(self, pin: bool) -> None:
        self._socket, child_socket = socket.socketpair()
        code = f"from {__name__} import serve; serve({child_socket.fileno()}, {os.getpid()})"
        # A blocked signal stays blocked in the child, from before its first instruction to its end.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with child_socket:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", code],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[child_socket.fileno()],
                    env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._messages = Connection(os.dup(self._socket.fileno()))
        self._answers: SimpleQueue[tuple[Batch, Noise] | Exception] = SimpleQueue()
        device = torch.cuda.current_device() if pin else None
        self._receiver = threading.Thread(target=self._receive_batches, args=(device,), daemon=True)
        self._receiver.start()
        atexit.register(self.close)

    def send(self, message: LoaderSpec | range) -> None:
        """Sends the spec, or the sample numbers of a batch, without waiting for an answer."""
        try:
            self._messages.send(message)
        except OSError:
            self._receiver.join()  # The process has died, and `receive` will say why.

    def receive(self) -> tuple[Batch, Noise]:
        """Waits for the next batch and returns it, or raises the error that the process met."""
        answer = self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        """Kills the process."""
        atexit.unregister(self.close)
        self._process.kill()
        self._receiver.join()
        self._process.wait()
        self._messages.close()
        self._socket.close()

    def _receive_batches(self, device: int | None) -> None:
        try:
            if device is not None:
                torch.cuda.set_device(device)  # Otherwise pinning would open a context on GPU 0.
            message = self._messages.recv()
            while not isinstance(message, Exception):
                self._answers.put(self._read_tensors(message, pin=device is not None))
                message = self._messages.recv()
            self._answers.put(message)
        except (EOFError, OSError):
            self._answers.put(UserError(f"a loader process {describe_exit(self._process.wait())}"))
        except Exception as error:
            self._answers.put(error)

    def _read_tensors(self, layout: list[tuple[torch.dtype, torch.Size]], pin: bool) -> tuple[Batch, Noise]:
        """Reads a batch whose tensors have the types and shapes of `layout`."""
        # All go straight into one buffer, so that the training thread meets no copy and hardly any wait for the GIL.
        sizes = [shape.numel() * dtype.itemsize for dtype, shape in layout]
        padded = [size + -size % ALIGN for size in sizes]
        buffer = torch.empty(sum(padded), dtype=torch.uint8, device="cpu", pin_memory=pin)
        rest = buffer.numpy().data
        while rest.nbytes:
            count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            rest = rest[count:]
        pieces = zip(buffer.split(padded), sizes, layout, strict=True)
        tensors = (piece[:size].view(dtype).view(shape) for piece, size, (dtype, shape) in pieces)
        batch_tensors = [next(tensors) for _ in Batch._fields[:-1]]
        conditions = Conditions._make(next(tensors) for _ in Conditions._fields)
        return Batch._make([*batch_tensors, conditions]), Noise(*tensors)


def serve(descriptor: int, parent: int) -> None:
    """Runs the loader process, on the socket with that file `descriptor`, for as long as the process `parent` lives.

    One thread sends requests to the store as sample numbers arrive, one assembles batches, and one hands them over.
    """
    exit_with_parent(parent)
    stream = socket.socket(fileno=descriptor)
    messages = Connection(os.dup(descriptor))
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
    started: SimpleQueue[PendingBatch | Exception] = SimpleQueue()
    sender = ThreadPoolExecutor(1)

    def start_batches() -> None:
        try:
            while True:
                started.put(loader.start(messages.recv()))
        except Exception as error:
            started.put(error)

    def send(batch: Batch, noise: Noise) -> None:
        tensors = [*cast(tuple[Tensor, ...], batch[:-1]), *batch.conditions, *noise.tensors()]
        messages.send([(tensor.dtype, tensor.shape) for tensor in tensors])
        for tensor in filter(Tensor.numel, tensors):
            stream.sendall(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            if padding := -tensor.nbytes % ALIGN:
                stream.sendall(bytes(padding))

    try:
        loader = BatchLoader(messages.recv())
        threading.Thread(target=start_batches, daemon=True).start()
        while True:
            pending = started.get()
            if isinstance(pending, Exception):
                raise pending
            sender.submit(send, *loader.finish(pending)).add_done_callback(_exit_if_failed)
    except (UserError, OSError) as error:
        sender.submit(messages.send, error if isinstance(error, StoreUnavailable) else UserError(str(error))).result()
    except Exception:
        sender.submit(messages.send, RuntimeError(f"a loader process failed:\n{traceback.format_exc()}")).result()
    finally:
        os._exit(1)  # This does not wait for the requests in flight.


def _exit_if_failed(sending: Future[None]) -> None:
    if sending.exception():
        os._exit(1)
