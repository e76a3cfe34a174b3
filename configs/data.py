"""The `data` settings: which windows a run trains on, and how they are read."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from wamkit.configs.base import CommaList, Frozen, Text
from wamkit.configs.spec import Normalization

Fraction = Annotated[float, Field(ge=0, lt=1)]


class LoaderSettings(Frozen):
    """How and from where data is read. None of it changes a sample."""

    shards: Text | None = None
    # Loader processes for each rank; 0 reads in the training process.
    workers: Annotated[int, Field(ge=0, le=64)] = 2
    # Requests that each loader keeps in flight.
    concurrency: Annotated[int, Field(ge=1, le=512)] = 32
    # A folder on each node's own disk, for the index of remote shards and the cache. Left unset, it is in TMPDIR.
    cache_dir: Text | None = None
    # How much of remote shards to keep there, for each node.
    cache_gb: NonNegativeFloat = 0


class DataSettings(LoaderSettings):
    READING: ClassVar[frozenset[str]] = frozenset(LoaderSettings.model_fields)

    # `paper` draws few-shot demos, weights the statistics and clamps actions as Simple-WAM's code does.
    protocol: Literal["default", "paper"] = "default"

    # Names of sources or tasks: left out, or trained on without their actions.
    held_out: CommaList[str] = ()
    video_only: CommaList[str] = ()
    # Makes each block of this many consecutive episodes a task, named by its number from 0.
    task_block: PositiveInt | None = None
    demos_per_task: PositiveInt | None = None
    validation_share: Fraction = 0.0
    # Draws the demos and the validation episodes. Left unset, it is `run.seed`.
    split_seed: NonNegativeInt | None = None

    # How often each window of a source comes in an epoch, if not once.
    weights: dict[str, PositiveFloat] = {}  # noqa: RUF012 (pydantic copies it)
    # Of samples without actions. Left unset, it is their share of the windows, but at most half.
    video_share: Fraction | None = None

    normalization: Normalization = "minmax"
    # Of the episodes used in `training`, of `all` episodes, or those of a model or a released statistics file.
    statistics: Text = "training"
    # Action values that are deltas: past an episode's end they are 0 rather than repeated.
    zero_pad_actions: CommaList[NonNegativeInt] = ()
