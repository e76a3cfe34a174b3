"""A loader in a process of its own: both ends of the socket between it and the trainer.

It is a fresh interpreter, as neither s3fs nor CUDA survives a fork. It is not torch's DataLoader, whose workers die
of the signal that asks the trainer to save, and whose shared memory a killed job leaves behind.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import cast

import torch
from torch import Tensor

from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system.signals import STOP_SIGNALS
from wamkit.pipeline.data.loader import Loader, Pending, Recipe
from wamkit.pipeline.model.batch import Batch, Conditions, Noise

ALIGN = 64
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    # Otherwise glibc returns each batch's memory to the kernel, and the next one has to fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "1",  # and it would keep that much for each thread
}


class Worker:
    """Answers each `ask` with one `take`, in order."""

    def __init__(self, pin: bool) -> None:
        self._socket, theirs = socket.socketpair()
        code = f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"
        # A blocked signal stays blocked in the child, from before its first instruction to its end.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", code],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._messages = Connection(os.dup(self._socket.fileno()))
        self._answers: SimpleQueue[tuple[Batch, Noise] | Exception] = SimpleQueue()
        device = torch.cuda.current_device() if pin else None
        self._receiver = threading.Thread(target=self._receive, args=(device,), daemon=True)
        self._receiver.start()
        atexit.register(self.close)

    def ask(self, message: Recipe | range) -> None:
        """The first message is the recipe, which has no answer."""
        try:
            self._messages.send(message)
        except OSError:
            self._receiver.join()  # it has died, and `take` will say why

    def take(self) -> tuple[Batch, Noise]:
        answer = self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        atexit.unregister(self.close)
        self._process.kill()
        self._receiver.join()
        self._process.wait()
        self._messages.close()
        self._socket.close()

    def _receive(self, device: int | None) -> None:
        try:
            if device is not None:
                torch.cuda.set_device(device)  # or pinning would open a context on GPU 0
            while not isinstance(message := self._messages.recv(), Exception):
                self._answers.put(self._read_tensors(message, pin=device is not None))
            self._answers.put(message)
        except (EOFError, OSError):
            status = self._process.wait()
            cause = "was killed, perhaps for lack of memory" if status == -signal.SIGKILL else f"ended ({status})"
            self._answers.put(UserError(f"a loader process {cause}"))
        except Exception as error:
            self._answers.put(error)

    def _read_tensors(self, layout: list[tuple[torch.dtype, torch.Size]], pin: bool) -> tuple[Batch, Noise]:
        # Straight into one buffer, so that the training thread meets no copy and hardly any wait for the GIL.
        sizes = [shape.numel() * dtype.itemsize for dtype, shape in layout]
        padded = [size + -size % ALIGN for size in sizes]
        buffer = torch.empty(sum(padded), dtype=torch.uint8, device="cpu", pin_memory=pin)
        rest = buffer.numpy().data
        while rest.nbytes:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        pieces = zip(buffer.split(padded), sizes, layout, strict=True)
        tensors = (piece[:size].view(dtype).view(shape) for piece, size, (dtype, shape) in pieces)
        plain = [next(tensors) for _ in Batch._fields[:-1]]
        conditions = Conditions._make(next(tensors) for _ in Conditions._fields)
        return Batch._make([*plain, conditions]), Noise._make(tensors)


def serve(descriptor: int, parent: int) -> None:
    """The worker process. One thread sends requests as numbers arrive, one assembles batches, one hands them over."""
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    stream, messages = socket.socket(fileno=descriptor), Connection(os.dup(descriptor))
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
    started: SimpleQueue[Pending | Exception] = SimpleQueue()
    sender = ThreadPoolExecutor(1)

    def start_batches() -> None:
        try:
            while True:
                started.put(loader.start(messages.recv()))
        except Exception as error:
            started.put(error)

    def send(batch: Batch, noise: Noise) -> None:
        tensors = [*cast(tuple[Tensor, ...], batch[:-1]), *batch.conditions, *noise]
        messages.send([(tensor.dtype, tensor.shape) for tensor in tensors])
        for tensor in filter(Tensor.numel, tensors):
            stream.sendall(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
            if padding := -tensor.nbytes % ALIGN:
                stream.sendall(bytes(padding))

    try:
        loader = Loader(messages.recv())
        threading.Thread(target=start_batches, daemon=True).start()
        while not isinstance(pending := started.get(), Exception):
            sender.submit(send, *loader.finish(pending)).add_done_callback(_exit_if_failed)
        raise pending
    except (UserError, OSError) as error:
        sender.submit(messages.send, error if isinstance(error, StoreUnavailable) else UserError(str(error))).result()
    except Exception:
        sender.submit(messages.send, RuntimeError(f"a loader process failed:\n{traceback.format_exc()}")).result()
    finally:
        os._exit(1)  # without waiting for requests in flight


def _exit_if_failed(sending: Future[None]) -> None:
    if sending.exception():
        os._exit(1)


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
