"""The processes of a training job: which one this is, and how they exchange small messages."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _abort_process_group

from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.settings import Settings
from wamkit.pipeline.runtime.device import choose_device

START_SECONDS = 1800  # The first heartbeat may come this much later, because of downloads and slow file systems.

_first_device_type: dict[int, str] = {}  # by process id


class Placement(NamedTuple):
    """A process's place in its job."""

    rank: int
    world: int  # the number of ranks
    local_rank: int  # among the ranks of its node
    rendezvous: str  # a torch.distributed `init_method`


class Ranks:
    """This process's view of the job's ranks. All ranks must call each method together.

    Tensor-parallel peers are neighbours, as in Megatron, so that they share a node where they can.

    Args:
        device: This rank's device.
        control: A process group on the CPU, so that small messages do not queue behind the GPU's work.
        tensor_size: How many ranks split each layer.
        heartbeat: Tells the watchdog that this rank has made progress.
    """

    def __init__(self, device: torch.device, control: Any, tensor_size: int, heartbeat: Callable[[], None]) -> None:
        self.rank = dist.get_rank()
        self.world = dist.get_world_size()
        self.is_rank0 = self.rank == 0
        self.tensor_size = tensor_size
        self.data_size = self.world // tensor_size
        self.data_rank, self.tensor_rank = divmod(self.rank, tensor_size)
        self.device = device
        self.heartbeat = heartbeat
        self._control = control

    def gather(self, values: list[float]) -> Tensor:
        """Returns every rank's `values`, as float64 [ranks, values]."""
        rows = [torch.empty(len(values), dtype=torch.float64) for _ in range(self.world)]
        dist.all_gather(rows, torch.tensor(values, dtype=torch.float64), self._control)
        return torch.stack(rows)

    def gather_objects[T](self, value: T) -> list[T]:
        """Returns every rank's `value`, in the order of the ranks."""
        values = [value] * self.world
        dist.all_gather_object(values, value, self._control)
        return values

    def first_message(self, message: str | None) -> str | None:
        """Returns the `message` of the first rank that has one, or None."""
        return next(filter(None, self.gather_objects(message)), None)

    def run_on_rank0[T](self, work: Callable[[], T]) -> T:
        """Calls `work` on rank 0, and returns its result on every rank.

        A UserError or OSError is raised on every rank too, so that none is left waiting.
        """
        result: list[Any] = [None]
        if self.is_rank0:
            try:
                result[0] = work()
            except (UserError, OSError) as error:
                result[0] = error if isinstance(error, StoreUnavailable) else UserError(str(error))
        dist.broadcast_object_list(result, 0, self._control)
        if isinstance(result[0], UserError | StoreUnavailable):
            raise result[0]
        return result[0]


@contextmanager
def join_ranks(placement: Placement, settings: Settings) -> Iterator[Ranks]:
    """Connects this process to the job's other ranks for the length of the block, under a watchdog.

    However the block ends, no process group is left, so the same process can start another job.

    Raises:
        UserError: The other ranks cannot be reached, or one of them is lost.
    """
    device = choose_device(settings.launch.device, placement.local_rank)
    if _first_device_type.setdefault(os.getpid(), device.type) != device.type:
        raise UserError(f"DeepSpeed keeps its first device, so start a new Python process to train on {device.type}")
    # DeepSpeed reads both variables, and the first already when it is imported.
    os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": str(device.index or 0)}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.reset_peak_memory_stats(device)  # `memory_gb` must not report earlier work in this process.
    seconds = 60 * settings.parallel.timeout_minutes
    # The watchdog should fire before this timeout, since it can say where the rank is stuck.
    timeout = timedelta(seconds=seconds + START_SECONDS + 60)
    trouble = "cannot reach the other ranks (if nodes have several networks, name one in GLOO_SOCKET_IFNAME)"
    with _watchdog(placement.rank, seconds) as heartbeat:
        try:
            with _process_group(placement, device, timeout):
                control = dist.new_group(backend="gloo", timeout=timeout)
                trouble = "lost another rank, which has probably died"
                yield Ranks(device, control, settings.parallel.tensor, heartbeat)
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
                raise
            # The rank that caused this has the better message, so let it speak first.
            time.sleep(2)
            cause = str(error).splitlines()[0][:300]
            raise UserError(f"rank {placement.rank} {trouble}: {cause}") from None


@contextmanager
def _process_group(placement: Placement, device: torch.device, timeout: timedelta) -> Iterator[None]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, placement.rendezvous, timeout, placement.world, placement.rank)
    try:
        yield
    except BaseException:
        # Destroying the groups would wait for NCCL's unfinished collectives, which a failed rank never joins.
        _abort_process_group()
        raise
    dist.destroy_process_group()


@contextmanager
def _watchdog(rank: int, seconds: float) -> Iterator[Callable[[], None]]:
    """Yields a heartbeat, and ends the process after `seconds` without one, so that a hung job frees its GPUs."""
    last_heartbeat = time.monotonic() + START_SECONDS
    finished = threading.Event()

    def heartbeat() -> None:
        nonlocal last_heartbeat
        last_heartbeat = time.monotonic()

    def watch() -> None:
        while not finished.wait(1):
            if time.monotonic() - last_heartbeat > seconds:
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
        yield heartbeat
    finally:
        finished.set()
