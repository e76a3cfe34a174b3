"""Saves checkpoints in the background, with the ranks sharing the writing."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

from torch import Tensor

from wamkit.checkpoints import cleanup, store
from wamkit.checkpoints.store import CHECKPOINTS, MILESTONES, CheckpointManifest, Progress, Run
from wamkit.checkpoints.tensors import Shapes, group_names, new_tensor, write_tensors
from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system import storage
from wamkit.pipeline.training.ranks import Ranks

FILE_VALUES = 250_000_000  # This many float32 values make a file of 1 GB.


class Saver:
    """Writes one rank's share of each checkpoint while training goes on.

    `begin` copies the share to host memory and starts writing it. After each step the trainer adds up `pending` over
    the ranks and passes the sum to `advance`. Once it is zero, rank 0 commits the checkpoint.

    Args:
        run_dir: The run's folder.
        run: The run's description, which goes into each manifest.
        keep: How many checkpoints to keep.
        ranks: The job's ranks.
        before_commit: Runs on rank 0 in a background thread before each commit, which it prevents by raising.
    """

    def __init__(self, run_dir: str, run: Run, keep: int, ranks: Ranks, before_commit: Callable[[], None]) -> None:
        self._run_dir = run_dir
        self._run = run
        self._keep = keep
        self._ranks = ranks
        self._before_commit = before_commit
        self._pool = ThreadPoolExecutor(2)
        self._tasks: list[Future[None]] = []
        self._uncommitted: dict[str, CheckpointManifest] = {}  # by folder
        self._committed_steps: deque[int] = deque()
        self._host_copies: dict[tuple[str, str], Tensor] = {}  # by file and name

    def begin(
        self,
        progress: Progress,
        shapes: Shapes,
        gather: Callable[[str], Iterator[tuple[str, Tensor]]],
        checkpoint: bool = True,
        milestone: bool = False,
    ) -> None:
        """Starts to save a checkpoint, a milestone or both, after waiting for the save before. All ranks must call it.

        Args:
            progress: How far the run has come.
            shapes: The shape of each stored tensor.
            gather: Yields the name and the whole value of each tensor of a kind, in the order of `shapes`.
            checkpoint: Whether to save a checkpoint.
            milestone: Whether to save a milestone.
        """
        self.finish()
        values_per_rank = math.ceil(sum(map(math.prod, shapes.values())) / self._ranks.world)
        groups = group_names(shapes, min(FILE_VALUES, values_per_rank))
        kinds = self._run.kinds if checkpoint else self._run.kinds[:1]
        files = {kind: [f"{kind}-{number:05d}.safetensors" for number in range(len(groups))] for kind in kinds}
        counts = {file: len(names) for kind in kinds for file, names in zip(files[kind], groups, strict=True)}
        # The milestone is committed first, since a run that resumes from this checkpoint would never write it.
        saves = {MILESTONES: {kinds[0]: files[kinds[0]]}} if milestone else {}
        if checkpoint:
            saves[CHECKPOINTS] = files
        tensors = chain.from_iterable(map(gather, kinds))
        for file, content in copy_own_files(counts, tensors, self._ranks.rank, self._ranks.world, self._to_host):
            for folder, wanted in saves.items():
                if file in chain.from_iterable(wanted.values()):
                    url = storage.join(store.checkpoint_url(self._run_dir, progress.step, folder), file)
                    self._tasks.append(self._pool.submit(_write, url, content))
        for folder, wanted in saves.items():
            self._uncommitted[folder] = CheckpointManifest(run=self._run, progress=progress, files=wanted)

    def pending(self) -> int:
        """Returns how many writes this rank has left. The error of a failed write is raised here."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            if error := task.exception():
                message = f"cannot save a checkpoint in {self._run_dir} (earlier ones are intact): {error}"
                if isinstance(error, StoreUnavailable):
                    raise StoreUnavailable(error.errno, message)
                raise UserError(message)
        return len(self._tasks)

    def advance(self, pending_anywhere: int) -> None:
        """Starts the commit if no writes are left. `pending_anywhere` is the sum of every rank's `pending`."""
        if self._uncommitted and not pending_anywhere:
            if self._ranks.is_rank0:
                self._tasks.append(self._pool.submit(self._commit, self._uncommitted))
            self._uncommitted = {}

    def newly_committed(self) -> Iterator[int]:
        """Yields, on rank 0, the step of each checkpoint that has been committed since the last call."""
        while self._committed_steps:
            yield self._committed_steps.popleft()

    def finish(self) -> None:
        """Waits until the last save is committed. All ranks must call it."""
        previous = None
        while True:
            pending = int(self._ranks.gather([self.pending()]).sum())
            if not pending and not self._uncommitted:
                return
            if pending != previous:
                self._ranks.heartbeat()
            previous = pending
            self.advance(pending)
            time.sleep(0.02)

    def close(self) -> None:
        """Waits for the writes that have begun, and cancels the others."""
        self._pool.shutdown(cancel_futures=True)
        self._host_copies.clear()

    def _to_host(self, file: str, name: str, tensor: Tensor) -> Tensor:
        """Copies `tensor` to where the last save had it. Training waits for this, and new pages fill slowly."""
        if (file, name) not in self._host_copies:
            self._host_copies[file, name] = new_tensor(tensor.shape, tensor.dtype)
        return self._host_copies[file, name].copy_(tensor)

    def _commit(self, manifests: dict[str, CheckpointManifest]) -> None:
        self._before_commit()
        for folder, manifest in manifests.items():
            store.commit(self._run_dir, manifest, folder)
        if CHECKPOINTS in manifests:
            self._committed_steps.append(manifests[CHECKPOINTS].progress.step)
            cleanup.prune(self._run_dir, self._keep)


def copy_own_files(
    counts: dict[str, int],
    tensors: Iterator[tuple[str, Tensor]],
    rank: int,
    world: int,
    to_host: Callable[[str, str, Tensor], Tensor],
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yields the name of each file that this rank writes, with its tensors in host memory.

    Gathering a tensor takes every rank, so it stands still while any one of them copies. Each rank therefore keeps its
    file on the GPU until all have one, and then they copy together.

    Args:
        counts: How many of `tensors` go into each file, in order. The files are dealt out to the ranks in turn.
        tensors: Gathers each tensor when it is asked for it.
        rank: This rank.
        world: The number of ranks.
        to_host: Returns a copy of a tensor in host memory, given its file, its name and itself.
    """
    files = list(counts)
    for start in range(0, len(files), world):
        own_file = None
        for owner, file in enumerate(files[start : start + world]):
            gathered = islice(tensors, counts[file])
            if owner == rank:
                own_file = file
                content = dict(gathered)
            else:
                deque(gathered, maxlen=0)  # This rank takes part in the gathering, and keeps nothing.
        if own_file:
            yield own_file, {name: to_host(own_file, name, tensor) for name, tensor in content.items()}
            content.clear()  # This frees the GPU's copy before the next file is gathered.


def _write(url: str, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        # A sum is far cheaper than a test of each value, and is finite only if they all are. NumPy computes it, since
        # torch would start OpenMP threads for this thread, which slow every later step: see `stop_openmp_threads`.
        if not math.isfinite(tensor.numpy().sum()):
            raise UserError(f"{name} is not finite")
    write_tensors(url, tensors)
