"""The `data` settings: which windows a run trains on, and how they are read."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from wamkit.configs.base import CommaList, Frozen, Text
from wamkit.configs.spec import Normalization

Fraction = Annotated[float, Field(ge=0, lt=1)]


class LoaderSettings(Frozen):
    """How and from where shards are read. None of these changes a sample, so they may differ when a run resumes."""

    shards: Text | tuple[Text, ...] | None = Field(
        default=None,
        description="The folder or URL of the shard set that `wam prepare` wrote, or a list of several, as in "
        "`[a, b]`. A copy at another URL counts as the same data.",
    )
    workers: Annotated[int, Field(ge=0, le=64)] = Field(
        default=2,
        description="The number of loader processes for each rank. With 0, the training process reads the data itself.",
    )
    concurrency: Annotated[int, Field(ge=1, le=512)] = Field(
        default=32, description="The number of read requests that each loader process keeps in flight."
    )
    cache_dir: Text | None = Field(
        default=None,
        description="A folder on each node's own disk, which holds the index of remote shards and the cache. If it is "
        "unset, `TMPDIR` is used. The files go in a private sub-folder, `wamkit-UID`.",
    )
    cache_gb: NonNegativeFloat = Field(
        default=0,
        description="How many gigabytes of remote shards each node keeps in `data.cache_dir`. When the cache is full, "
        "the oldest data goes. It is refused for local shards.",
    )

    @property
    def shard_urls(self) -> tuple[str, ...]:
        """The URLs in `shards`, however many there are."""
        return (self.shards,) if isinstance(self.shards, str) else self.shards or ()


class DataSettings(LoaderSettings):
    """Which windows a run trains on, how they are mixed and normalised, and how they are read."""

    # The names of the settings that change no sample.
    READING: ClassVar[frozenset[str]] = frozenset(LoaderSettings.model_fields)

    protocol: Literal["default", "paper"] = Field(
        default="default",
        description="With `paper`, training draws few-shot demos, weights the statistics and clamps action targets as "
        "Simple-WAM's code does. Keep `default` for your own robot.",
    )
    held_out: CommaList[str] = Field(
        default=(),
        description="The robots, sources or tasks to leave out of training, by the names that `wam inspect` lists.",
    )
    video_only: CommaList[str] = Field(
        default=(),
        description="The robots, sources or tasks to train on without their actions. With `all`, the run trains on "
        "video alone, and uses no state either.",
    )
    exclude_episodes: dict[str, CommaList[NonNegativeInt]] = Field(
        default={},
        description="The numbers of episodes to leave out, by their source's name, as in `{kitchen: [3, 17]}`.",
    )
    success_column: Text | None = Field(
        default=None,
        description="A column of the sources, such as `next.success`. Demos in which it is never true are left out.",
    )
    trim_idle: bool = Field(
        default=False,
        description="Whether to leave out the windows before the robot starts to move in each demo, and after it has "
        "stopped.",
    )
    task_block: PositiveInt | None = Field(
        default=None,
        description="If it is set, each block of this many consecutive demos counts as one task, named by its number "
        "from 0.",
    )
    demos_per_task: PositiveInt | None = Field(
        default=None,
        description="If it is set, training keeps only this many demos of each task. A task with fewer keeps all of "
        "them, with a warning. Action-free video is not thinned.",
    )
    validation_share: Fraction = Field(
        default=0.0, description="The share of each robot's demos that is set aside for validation, as whole episodes."
    )
    split_seed: NonNegativeInt | None = Field(
        default=None,
        description="The seed that draws the few-shot demos and the validation episodes. If it is unset, `run.seed` "
        "is used.",
    )
    weights: dict[str, PositiveFloat] = Field(
        default={},
        description="How often each window of a robot or a source comes in an epoch, by its name, as in `{kitchen: 3, "
        "droid: 0.2}`. What is not named has a weight of 1.",
    )
    video_share: Fraction | None = Field(
        default=None,
        description="The share of training samples that have no actions. If it is unset, it is their share of the "
        "windows, but at most half.",
    )
    normalization: Normalization = Field(
        default="minmax",
        description="How actions and states are normalised. `minmax` maps each value's range to [−1, 1], "
        "`quantile` maps its 1st and 99th percentiles there, and `meanstd` subtracts its mean and divides by its "
        "standard deviation.",
    )
    relative_actions: CommaList[str] = Field(
        default=(),
        description="The action values that the model learns relative to the state at the start of the chunk: some "
        "by name or by position from 0, or `all` for all but grippers. `ROBOT:` in front of one applies it to that "
        "robot alone. They must be absolute targets, and the policy returns them as such.",
    )
    statistics: Text = Field(
        default="training",
        description="Where the normalising statistics come from. `training` uses the episodes that are trained on, "
        "and `all` uses every episode. You can also give a model folder, a Hub model, or a statistics file released "
        "with Fast-WAM or Simple-WAM.",
    )
    zero_pad_actions: CommaList[NonNegativeInt] = Field(
        default=(),
        description="The positions in the action, from 0, whose values become 0 past an episode's end instead of "
        "repeating. List the values that your data records as changes, such as LIBERO's end-effector motion. This "
        "only affects padding; it does not make actions relative.",
    )
