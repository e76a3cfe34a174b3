"""Opens the shard sets of a run, and checks that one model can train on all of them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from wamkit.configs.data import LoaderSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import SHARED_INPUTS
from wamkit.configs.system import storage
from wamkit.data_prep.shards import ShardSet
from wamkit.data_prep.shards.layout import robot_sets
from wamkit.data_prep.shards.reader import SourceIndex

# The version of a run's one shard set, or of each of several by the name of its first source.
DataVersion = int | dict[str, int]

OPENED_AT_ONCE = 32


def open_sets(settings: LoaderSettings, version: DataVersion | None = None) -> list[ShardSet]:
    """Opens the shard sets that `data.shards` names, with those of the further robots that were prepared into them.

    Args:
        settings: The `data` settings.
        version: For a run that has begun, what `version_of` gave then. Sets that were added since are left out.

    Raises:
        UserError: A set is missing or given twice, or the sets cannot be trained on together.
    """
    urls = [storage.absolute(url) for url in settings.shard_urls]
    if not urls:
        raise UserError("give data.shards=URL, the output of `wam prepare`")
    if "," in urls[0] and not storage.exists(urls[0]):
        raise UserError(f"there are no shards at {urls[0]}; to give several, write a list: 'data.shards=[a, b]'")
    if settings.cache_gb and all(map(storage.is_local, urls)):
        raise UserError(f"data.cache_gb is for remote shards, and {urls[0]} is read in place; leave it out")
    reading = settings.model_copy(update={"cache_gb": 0})  # Only the loader reads enough to need the cache.
    if isinstance(version, int):
        if len(urls) > 1:
            raise UserError(f"the run began on one shard set, but data.shards has {len(urls)}; choose another run.dir")
        return [ShardSet(urls[0], version, reading)]

    found = _map(robot_sets, urls)
    sets = _map(lambda url: ShardSet(url, None, reading), chain.from_iterable(found))
    if version is not None:
        sets = _map(lambda name: ShardSet(_holder_of(name, sets).url, version[name], reading), version)
        if unused := [below[0] for below in found if not any(shards.url in below for shards in sets)]:
            raise UserError(f"the run did not begin on {format_list(unused)}; leave it out, or choose another run.dir")
    _refuse_repeats(sets)
    for shards in sets[1:]:
        _require_shared_inputs(sets[0], shards)
    return sets


def version_of(sets: Sequence[ShardSet]) -> DataVersion:
    """Returns what `open_sets` needs to open the same `sets` again, wherever they have been copied to."""
    if len(sets) == 1:
        return sets[0].manifest.version
    return {shards.indexes[0].source.name: shards.manifest.version for shards in sets}


def preload(indexes: Iterable[SourceIndex], tables: Sequence[str], threads: int = OPENED_AT_ONCE) -> None:
    """Fetches these `tables` of the `indexes` in several `threads`, so that none waits for the one before."""

    def load(index: SourceIndex) -> None:
        for name in tables:
            getattr(index, name)  # Each is a cached property.

    _map(load, {index for index in indexes if tables[-1] not in vars(index)}, threads)


def _map[T, U](function: Callable[[T], U], items: Iterable[T], threads: int = OPENED_AT_ONCE) -> list[U]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def _holder_of(source: str, sets: Sequence[ShardSet]) -> ShardSet:
    for shards in sets:
        if any(index.source.name == source for index in shards.indexes):
            return shards
    raise UserError(
        f"the run began on a shard set that holds {source}; add it to data.shards, or choose another run.dir"
    )


def _refuse_repeats(sets: Sequence[ShardSet]) -> None:
    for url, count in Counter(storage.resolved(shards.url) for shards in sets).items():
        if count > 1:
            raise UserError(
                f"data.shards gives {url} twice; a shard set includes the robots that were prepared into it, "
                "and data.weights repeats a source"
            )
    holders: dict[str, str] = {}
    for shards in sets:
        for index in shards.indexes:
            name = index.source.name
            if holders.setdefault(name, shards.url) != shards.url:
                raise UserError(
                    f"{holders[name]} and {shards.url} both hold a source named {name}; give only one of them or, "
                    "if they share no episode, prepare one again with another prepare.name"
                )


def _require_shared_inputs(first: ShardSet, other: ShardSet) -> None:
    ours = first.manifest.inputs
    theirs = other.manifest.inputs
    differing = [name for name in SHARED_INPUTS if getattr(ours, name) != getattr(theirs, name)]
    if not ours.encoders.matches(theirs.encoders) or ours.text_dim != theirs.text_dim:
        differing.insert(0, "encoders")
    if differing:
        lines = [f"  prepare.{name}: {getattr(ours, name)!r} and {getattr(theirs, name)!r}" for name in differing]
        heading = f"{first.url} and {other.url} differ in what one model must share; prepare them with the same values:"
        raise UserError("\n".join([heading, *lines]))
