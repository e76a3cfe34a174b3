"""Saves checkpoints in the background, with the ranks sharing the writing."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

from torch import Tensor

from wamkit.checkpoints import cleanup, store
from wamkit.checkpoints.store import KINDS, CheckpointManifest, Progress, Run
from wamkit.checkpoints.tensors import Shapes, group_names, write_tensors
from wamkit.configs.errors import StoreUnavailable, UserError
from wamkit.configs.system import storage
from wamkit.pipeline.training.ranks import Ranks

FILE_VALUES = 250_000_000  # 1 GB


class Saver:
    """`begin` copies this rank's share to its memory. Rank 0 commits once `advance` hears that all are stored."""

    def __init__(self, run_dir: str, run: Run, keep: int, ranks: Ranks, before_commit: Callable[[], None]) -> None:
        self.run_dir, self.run, self.keep, self.ranks, self.before_commit = run_dir, run, keep, ranks, before_commit
        self._pool = ThreadPoolExecutor(2)
        self._tasks: list[Future[None]] = []
        self._uncommitted: CheckpointManifest | None = None

    def begin(self, progress: Progress, shapes: Shapes, gather: Callable[[str], Iterator[tuple[str, Tensor]]]) -> None:
        """All ranks must call it. `gather` gives each whole tensor of a kind, in the order of `shapes`."""
        self.finish()
        share = math.ceil(sum(map(math.prod, shapes.values())) / self.ranks.world)
        groups = group_names(shapes, min(FILE_VALUES, share))
        files = {kind: [f"{kind}-{number:05d}.safetensors" for number in range(len(groups))] for kind in KINDS}
        counts = {file: len(names) for kind in KINDS for file, names in zip(files[kind], groups, strict=True)}
        tensors = chain.from_iterable(map(gather, KINDS))
        folder = store.checkpoint_url(self.run_dir, progress.step)
        for file, content in copy_own_files(counts, tensors, self.ranks.rank, self.ranks.world):
            self._tasks.append(self._pool.submit(_write, storage.join(folder, file), content))
        self._uncommitted = CheckpointManifest(run=self.run, progress=progress, files=files)

    def pending(self) -> int:
        """How many writes this rank has left. A write that failed is raised here."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            if error := task.exception():
                message = f"cannot save a checkpoint in {self.run_dir} (earlier ones are intact): {error}"
                raise (
                    StoreUnavailable(error.errno, message)
                    if isinstance(error, StoreUnavailable)
                    else UserError(message)
                )
        return len(self._tasks)

    def advance(self, pending_anywhere: int) -> None:
        if self._uncommitted and not pending_anywhere:
            if self.ranks.is_first:
                self._tasks.append(self._pool.submit(self._commit, self._uncommitted))
            self._uncommitted = None

    def finish(self) -> None:
        """Waits until the last save is committed. All ranks must call it."""
        before = None
        while (pending := int(self.ranks.gather([self.pending()]).sum())) or self._uncommitted:
            if pending != before:
                self.ranks.heartbeat()
            before = pending
            self.advance(pending)
            time.sleep(0.02)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _commit(self, manifest: CheckpointManifest) -> None:
        self.before_commit()
        store.commit(self.run_dir, manifest)
        cleanup.prune(self.run_dir, self.keep)


def copy_own_files(
    counts: dict[str, int], tensors: Iterator[tuple[str, Tensor]], rank: int, world: int
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """This rank's files, with their tensors in host memory. `counts` is how many of `tensors` go into each file.

    Gathering takes every rank, so it stands still while any one copies. Each therefore keeps its file on the GPU
    until all have one, and then they copy together.
    """
    files = list(counts)
    for start in range(0, len(files), world):
        own_file, content = None, {}
        for owner, file in enumerate(files[start : start + world]):
            gathered = islice(tensors, counts[file])
            if owner == rank:
                own_file, content = file, dict(gathered)
            else:
                deque(gathered, maxlen=0)
        if own_file:
            yield own_file, {name: tensor.cpu() for name, tensor in content.items()}


def _write(url: str, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        # A sum is far cheaper than a test of each value, and is finite only if they all are.
        # torch's would leave this thread a team of CPU threads, which slows every later step: see `stop_openmp_threads`.
        if not math.isfinite(tensor.numpy().sum()):
            raise UserError(f"{name} is not finite")
    write_tensors(url, tensors)
