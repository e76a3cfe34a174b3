"""The batches of a run. They depend on the seed and the sample numbers, and never on which process reads them."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.loader import BatchLoader, LoaderSource, LoaderSpec
from wamkit.pipeline.data.order import SampleOrder
from wamkit.pipeline.data.worker import LoaderProcess
from wamkit.pipeline.model.batch import Batch, Noise

Batches = Generator[tuple[Batch, Noise], None, None]

VALIDATION_SEED = 2**63  # This is above every `run.seed`.


def training_batches(
    dataset: TrainingData, model: ModelSpec, seed: int, numbers: Sequence[range], pin: bool, action_draws: int = 1
) -> Batches:
    """Yields training batches with their noise, on the CPU. With `data.workers`, other processes prefetch them.

    Args:
        dataset: The run's data.
        model: The spec of the run's model. It gives the sizes, each robot's statistics, and how τ is drawn.
        seed: Decides the shuffle and the noise.
        numbers: The sample numbers of each batch.
        pin: Whether prefetched batches go into pinned memory.
        action_draws: The number of action noises for each sample.
    """
    spec = LoaderSpec(_sources(dataset), dataset.settings, SampleOrder(dataset.training, seed), model, action_draws)
    return _from_workers(spec, numbers, pin) if dataset.settings.workers else _in_process(spec, numbers)


def validation_batches(
    dataset: TrainingData, model: ModelSpec, numbers: Sequence[range], robot: int | None = None
) -> Batches:
    """Yields validation batches of that `robot`, or of all, with the same samples and noise at every call.

    The sample numbers below `dataset.validation_size(robot)` cover each validation window once.
    """
    order = SampleOrder(dataset.validation_pools(robot), VALIDATION_SEED)
    return _in_process(LoaderSpec(_sources(dataset), dataset.settings, order, model), numbers)


def _sources(dataset: TrainingData) -> list[LoaderSource]:
    sources = ((shards, stored) for shards in dataset.sets for stored in shards.manifest.sources)
    return [
        LoaderSource(shards.url, stored, shards.manifest.inputs, dataset.robot_of.get(position))
        for position, (shards, stored) in enumerate(sources)
    ]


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
