"""The processes of a run: who this one is, and how they agree."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.settings import Settings
from wamkit.pipeline.runtime.device import choose_device

T = TypeVar("T")

START_SECONDS = 1800  # allowed on top before the first progress, for downloads and slow file systems


class Placement(NamedTuple):
    rank: int
    world: int
    local_rank: int
    rendezvous: str  # a torch.distributed init_method


class Ranks:
    """Tensor-parallel peers are neighbours, as in Megatron, so that they share a node where they can."""

    def __init__(self, device: torch.device, control: Any, tensor: int, beat: Callable[[], None]) -> None:
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.tensor, self.data = tensor, self.world // tensor
        self.data_rank, self.tensor_rank = divmod(self.rank, tensor)
        self.is_first = self.rank == 0
        self.device = device
        self.heartbeat = beat  # tells the watchdog that this rank has made progress
        self._control = control  # on the CPU, so that small messages do not queue behind the GPU's work

    def gather(self, values: list[float]) -> Tensor:
        """Every rank's values, as [world, values]."""
        rows = [torch.empty(len(values), dtype=torch.float64) for _ in range(self.world)]
        dist.all_gather(rows, torch.tensor(values, dtype=torch.float64), self._control)
        return torch.stack(rows)

    def first_of(self, text: str | None) -> str | None:
        """The text of the first rank that has one."""
        texts: list[str | None] = [None] * self.world
        dist.all_gather_object(texts, text, self._control)
        return next(filter(None, texts), None)

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """What `work` gives on rank 0. Its failure is raised on every rank, so that none is left waiting."""
        box: list[Any] = [None]
        if self.is_first:
            try:
                box[0] = work()
            except (UserError, OSError) as error:
                box[0] = error if isinstance(error, StoreUnavailable) else UserError(str(error))
        dist.broadcast_object_list(box, 0, self._control)
        if isinstance(box[0], UserError | StoreUnavailable):
            raise box[0]
        return box[0]


@contextmanager
def join_ranks(placement: Placement, settings: Settings) -> Iterator[Ranks]:
    device = choose_device(settings.launch.device, placement.local_rank)
    # DeepSpeed reads both, the first when it is imported.
    os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": str(device.index or 0)}
    if device.type == "cuda":
        torch.cuda.set_device(device)
    seconds = 60 * settings.parallel.timeout_minutes
    # The watchdog comes first, since it can say where this rank is stuck.
    timeout = timedelta(seconds=seconds + START_SECONDS + 60)
    trouble = "cannot reach the other ranks (if nodes have several networks, name one in GLOO_SOCKET_IFNAME)"
    with _watchdog(placement.rank, seconds) as beat:
        try:
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, placement.rendezvous, timeout, placement.world, placement.rank)
            control = dist.new_group(backend="gloo", timeout=timeout)
            trouble = "lost another rank, which has probably died"
            yield Ranks(device, control, settings.parallel.tensor, beat)
            dist.destroy_process_group()
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
                raise
            # The rank that caused this has the better message, so let it speak first.
            time.sleep(2)
            cause = str(error).splitlines()[0][:300]
            raise UserError(f"rank {placement.rank} {trouble}: {cause}") from None


@contextmanager
def _watchdog(rank: int, seconds: float) -> Iterator[Callable[[], None]]:
    """Ends the process when it stops making progress, so that a hung job does not hold its GPUs."""
    last, finished = time.monotonic() + START_SECONDS, threading.Event()

    def beat() -> None:
        nonlocal last
        last = time.monotonic()

    def watch() -> None:
        while not finished.wait(1):
            if time.monotonic() - last > seconds:
                print(
                    f"wam: rank {rank} made no progress for {seconds:.0f} s (parallel.timeout_minutes): "
                    "it, or a rank that it waits for, is hung. It was here:",
                    file=sys.stderr,
                    flush=True,
                )
                faulthandler.dump_traceback(2)
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield beat
    finally:
        finished.set()
