"""The batches of a run. They depend on the seed and the sample numbers, and never on which process reads them."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

from wamkit.configs.model import Architecture
from wamkit.configs.spec import Scaling
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.loader import BatchLoader, LoaderSpec
from wamkit.pipeline.data.order import SampleOrder
from wamkit.pipeline.data.worker import LoaderProcess
from wamkit.pipeline.model.batch import Batch, Noise

Batches = Generator[tuple[Batch, Noise], None, None]

VALIDATION_SEED = 2**63  # This is above every `run.seed`.


def training_batches(
    dataset: TrainingData,
    scaling: Scaling,
    architecture: Architecture,
    seed: int,
    numbers: Sequence[range],
    pin: bool,
    action_draws: int = 1,
) -> Batches:
    """Yields training batches with their noise, on the CPU. With `data.workers`, other processes prefetch them.

    Args:
        dataset: The run's data.
        scaling: The statistics that normalise actions and states.
        architecture: Decides how τ is drawn.
        seed: Decides the shuffle and the noise.
        numbers: The sample numbers of each batch.
        pin: Whether prefetched batches go into pinned memory.
        action_draws: The number of action noises for each sample.
    """
    order = SampleOrder(dataset.training, seed)
    spec = LoaderSpec(dataset.url, dataset.version, dataset.settings, order, scaling, architecture, action_draws)
    return _from_workers(spec, numbers, pin) if dataset.settings.workers else _in_process(spec, numbers)


def validation_batches(
    dataset: TrainingData, scaling: Scaling, architecture: Architecture, numbers: Sequence[range]
) -> Batches:
    """Yields validation batches as `training_batches` does, with the same samples and noise at every call.

    The sample numbers below `dataset.validation_size` cover each validation window once.
    """
    order = SampleOrder(dataset.validation_or_demos, VALIDATION_SEED)
    spec = LoaderSpec(dataset.url, dataset.version, dataset.settings, order, scaling, architecture)
    return _in_process(spec, numbers)


def _in_process(spec: LoaderSpec, numbers: Sequence[range]) -> Batches:
    with closing(BatchLoader(spec)) as loader:
        for batch_numbers in numbers:
            yield loader.finish(loader.start(batch_numbers))


def _from_workers(spec: LoaderSpec, numbers: Sequence[range], pin: bool) -> Batches:
    count = len(numbers)
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(LoaderProcess(pin))) for _ in range(min(spec.settings.workers, count))]
        for worker in workers:
            worker.send(spec)
        requested = 0
        for received in range(count):
            # This keeps each worker's requests in flight while it assembles one batch and another waits here.
            prefetch = len(workers) * (2 + spec.settings.concurrency // len(numbers[received]))
            while requested < min(received + prefetch, count):
                workers[requested % len(workers)].send(numbers[requested])
                requested += 1
            yield workers[received % len(workers)].receive()
