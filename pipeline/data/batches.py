"""The batches of a run. Which they are depends on the seed and the sample numbers, never on who reads them."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing

from wamkit.configs.model import Architecture
from wamkit.configs.spec import Scaling
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.loader import Loader, Recipe
from wamkit.pipeline.data.order import Order
from wamkit.pipeline.data.worker import Worker
from wamkit.pipeline.model.batch import Batch, Noise

Batches = Generator[tuple[Batch, Noise], None, None]

VALIDATION_SEED = 2**63  # above every `run.seed`


def training_batches(
    dataset: TrainingData,
    scaling: Scaling,
    architecture: Architecture,
    seed: int,
    numbers: Sequence[range],
    pin: bool,
    action_draws: int = 1,
) -> Batches:
    """One batch for each range of sample numbers. With workers they are prefetched and, if asked, pinned."""
    recipe = Recipe(
        dataset.url,
        dataset.version,
        dataset.settings,
        Order(dataset.training, seed),
        scaling,
        architecture,
        action_draws,
    )
    return _from_workers(recipe, numbers, pin) if dataset.settings.workers else _in_process(recipe, numbers)


def validation_batches(
    dataset: TrainingData, scaling: Scaling, architecture: Architecture, numbers: Sequence[range]
) -> Batches:
    """The same samples and noise at every call, for numbers below `dataset.validation_size`."""
    order = Order(dataset.checked, VALIDATION_SEED)
    return _in_process(Recipe(dataset.url, dataset.version, dataset.settings, order, scaling, architecture), numbers)


def _in_process(recipe: Recipe, numbers: Sequence[range]) -> Batches:
    with closing(Loader(recipe)) as loader:
        for batch in numbers:
            yield loader.finish(loader.start(batch))


def _from_workers(recipe: Recipe, numbers: Sequence[range], pin: bool) -> Batches:
    count = len(numbers)
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(pin))) for _ in range(min(recipe.settings.workers, count))]
        for worker in workers:
            worker.ask(recipe)
        asked = 0
        for taken in range(count):
            # Enough to keep each worker's requests in flight while it assembles one batch and another waits here.
            ahead = len(workers) * (2 + recipe.settings.concurrency // len(numbers[taken]))
            while asked < min(taken + ahead, count):
                workers[asked % len(workers)].ask(numbers[asked])
                asked += 1
            yield workers[taken % len(workers)].take()
