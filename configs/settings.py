"""All settings of a run. The defaults are the paper's; presets and overrides change them."""

import math
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wamkit.configs.base import Frozen, Text
from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.model import WAN, ModelSettings
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.train import TrainSettings


class RunSettings(Frozen):
    """Where a run is stored, and its seed."""

    dir: Text | None = Field(
        default=None,
        description="The folder or URL for the run's checkpoints and metrics. If it already holds the run, training "
        "resumes.",
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = Field(
        default=0, description="The seed of the shuffle, the noise and any random weights."
    )


class ParallelSettings(Frozen):
    """How the model is spread over the GPUs. The layout changes memory and speed, but not what is learned."""

    zero: Annotated[int, Field(ge=0, le=3)] = Field(
        default=2,
        description="DeepSpeed's ZeRO stage. Stage 1 splits the optimizer's state among the ranks, 2 also the "
        "gradients, and 3 also the weights. Stage 0 splits nothing, and is only for `fp32`.",
    )
    tensor: PositiveInt = Field(
        default=1,
        description="The number of ranks that split each layer's heads and feed-forward width (tensor parallelism). "
        "It is 1, 2, 4 or 8 for the full model.",
    )
    offload: bool = Field(
        default=False, description="Whether the optimizer keeps its state in host memory and takes its step on the CPU."
    )
    bucket: PositiveInt = Field(
        default=200_000_000,
        description="The number of values that ZeRO reduces or gathers at once. A smaller bucket takes less GPU "
        "memory. ZeRO 2 without offload takes whole layers, and at least one.",
    )
    communication: Literal["fp32", "bf16"] = Field(
        default="fp32",
        description="The type in which ranks send and add up their gradients. `bf16` halves those bytes, for a slow "
        "network, and adds a rounding error. Sums over micro-batches stay in float32.",
    )
    timeout_minutes: PositiveFloat = Field(
        default=30,
        description="A rank that makes no progress for this many minutes is taken to have hung, and ends the job. "
        "Start-up gets 30 minutes more.",
    )


class LaunchSettings(Frozen):
    """The processes that prepare or train."""

    processes: PositiveInt | None = Field(
        default=None,
        description="The number of processes on this machine, or on each node of a cluster. If it is unset, there is "
        "one for each GPU, or one on the CPU.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto", description="Where the work runs. `auto` uses the GPUs if there are any."
    )


class CheckpointSettings(Frozen):
    """How often a run is saved, and how many checkpoints stay."""

    every: PositiveInt = Field(
        default=2000, description="The number of steps between checkpoints. The last step is always saved."
    )
    keep: PositiveInt = Field(
        default=3,
        description="The number of checkpoints to keep. An older one is removed only after a newer one is complete.",
    )
    milestone_every: PositiveInt | None = Field(
        default=None,
        description="If it is set, the weights of every so many steps are kept for good as a milestone, which has no "
        "optimizer state and cannot be resumed from.",
    )


class ValidationSettings(Frozen):
    """How often the model is checked during training, and on how much data."""

    every: NonNegativeInt = Field(
        default=1000,
        description="The number of steps between validations. There is always one when training ends, and with 0 that "
        "is the only one.",
    )
    windows: PositiveInt = Field(
        default=256,
        description="The most windows that a validation checks. They come from the episodes that "
        "`data.validation_share` sets aside, or from training demos if it sets none aside.",
    )


class WandbSettings(Frozen):
    """Logging to Weights & Biases."""

    mode: Literal["disabled", "offline", "online"] = Field(
        default="disabled",
        description="Whether metrics also go to Weights & Biases: at once (`online`), or into files that you sync "
        "later (`offline`).",
    )
    project: Text = Field(default="wamkit", description="The Weights & Biases project.")
    entity: Text | None = Field(
        default=None, description="The Weights & Biases team or user. If it is unset, your account's default is used."
    )


class Settings(Frozen):
    """All settings of a run, in sections: `settings.train.lr` is the key `train.lr`.

    Make them with `load_settings`, and change them with `replace`. `wam settings` describes every key.
    """

    prepare: PrepareSettings = PrepareSettings()
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    run: RunSettings = RunSettings()
    train: TrainSettings = TrainSettings()
    parallel: ParallelSettings = ParallelSettings()
    launch: LaunchSettings = LaunchSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    validation: ValidationSettings = ValidationSettings()
    wandb: WandbSettings = WandbSettings()

    _chosen_keys: tuple[str, ...] = ()

    @property
    def chosen_keys(self) -> tuple[str, ...]:
        """The dotted keys that the user set, in overrides or in files of their own, rather than through a preset."""
        return self._chosen_keys

    def replace(self, overrides: str | Iterable[str] | Mapping[str, Any]) -> "Settings":
        """Returns a copy with some values changed, as in `settings.replace({"run.dir": "runs/second"})`.

        Args:
            overrides: The new values, in any form that `load_settings` takes. Their keys count as chosen.

        Raises:
            UserError: A key is unknown, a value is impossible, or a new value would have no effect.
        """
        from wamkit.configs.load import replace_settings  # That module imports this one.

        return replace_settings(self, overrides)

    def value_of(self, key: str) -> Any:
        """Returns the value of the dotted `key`."""
        return attrgetter(key)(self)

    @property
    def distills(self) -> bool:
        """Whether the run distils `model.init` to one action step."""
        return self.train.objective == "distill"

    @property
    def lacks_teacher(self) -> bool:
        """Whether these are settings for distilling, which `wam distill` has not given a teacher."""
        return self.distills and self.model.init == WAN

    def __eq__(self, other: object) -> bool:
        # pydantic would also compare `_chosen_keys`, but who chose a value makes no difference to a run.
        return isinstance(other, Settings) and dict(self) == dict(other)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_tensor_parallel()
        if self.parallel.zero == 0 and (self.parallel.offload or self.train.precision != "fp32"):
            raise ValueError("parallel.zero=0 has neither offload nor float32 master weights; use 1, 2 or 3")
        if self.model.lora_rank and self.model.init is None:
            raise ValueError("model.lora_rank would freeze random weights; give model.init")
        if self.model.lora_rank and self.parallel.tensor > 1:
            raise ValueError(
                "model.lora_rank does not work with parallel.tensor; parallel.zero=3 also splits the weights"
            )
        if self.train.precision == "fp8":
            self._check_fp8()
        if self.distills:
            self._check_distilling()
        return self

    def _check_distilling(self) -> None:
        if not self.model.freeze_video or self.model.action_steps != 1:
            raise ValueError("train.objective=distill needs a frozen video expert and one step; use `wam distill`")
        if self.parallel.zero == 3 or self.parallel.tensor > 1:
            raise ValueError("distilling needs whole weights on each rank; use parallel.tensor=1 and parallel.zero=2")
        if self.train.precision == "fp8":
            raise ValueError("train.precision=fp8 is for training the video expert, which distilling freezes; use bf16")

    def _check_tensor_parallel(self) -> None:
        ranks = self.parallel.tensor
        sizes = {"heads": self.model.heads, "ffn": self.model.ffn, "action_ffn": self.model.action_ffn}
        common = math.gcd(*sizes.values())
        for name, size in sizes.items():
            if size % ranks:
                divisors = format_list(count for count in range(1, common + 1) if common % count == 0)
                raise ValueError(f"parallel.tensor={ranks} does not divide model.{name}={size}; use {divisors}")

    def _check_fp8(self) -> None:
        model = self.model
        if model.lora_rank:
            raise ValueError("train.precision=fp8 is for training the video expert in full; use bf16 with LoRA")
        if self.parallel.tensor > 1:
            raise ValueError("train.precision=fp8 has no split layers for parallel.tensor; use bf16 or parallel.zero=3")
        if any(size % 16 for size in (model.width, model.ffn, model.heads * model.head_dim)):
            raise ValueError(
                "train.precision=fp8 needs model.width, model.ffn and model.heads × model.head_dim "
                "to be multiples of 16; use bf16"
            )

    def void_training_keys(self) -> list[tuple[str, str, str]]:
        """Returns each rate, schedule or loss setting that another leaves without effect, that other, and a remedy."""
        train = self.train
        frozen = self.model.freeze_video
        has_own_rates = train.action_lr and (train.video_lr or frozen)
        rules = [
            (train.schedule != "wsd", "train.decay_share", "train.schedule", "set the schedule to wsd"),
            (train.schedule == "constant", "train.final_lr_share", "train.schedule", "use cosine or wsd"),
            (has_own_rates, "train.lr", "train.action_lr", "leave it out"),
            (frozen and train.video_lr, "train.video_lr", "model.freeze_video", "leave it out"),
            (frozen and self.model.video_weight, "model.video_weight", "model.freeze_video", "leave it out"),
        ]
        return [(key, ruling_key, remedy) for is_void, key, ruling_key, remedy in rules if is_void]

    def compiles_on(self, device_type: str) -> bool:
        """Returns whether training compiles the blocks on a device of that type, `cpu` or `cuda`."""
        model = self.model
        # ZeRO packs all weights end to end, and compiled GPU code takes every layer's to be aligned like the first's.
        split_sizes = (model.ffn, model.action_ffn, model.heads * model.head_dim)
        rank_sizes = [size // self.parallel.tensor for size in split_sizes]
        is_aligned = not any(size % 8 for size in (model.width, model.action_width, *rank_sizes))
        if self.train.compile is None:
            return device_type == "cuda" and is_aligned
        if self.train.compile and device_type == "cuda" and not is_aligned:
            raise UserError("on a GPU, train.compile needs each rank's share of every width to be a multiple of 8")
        return self.train.compile
