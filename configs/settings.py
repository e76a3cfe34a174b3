"""All settings of a run. The defaults are the paper's; presets and overrides change them."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wamkit.configs.base import CommaList, Frozen, Proportion, Text
from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.model import ModelSettings
from wamkit.configs.prepare import PrepareSettings

Beta = Annotated[float, Field(ge=0, lt=1)]
# `auto` is PyTorch's choice among its fused kernels, the next two are among those, and the last is a package.
AttentionBackend = Literal["auto", "cudnn", "flash", "flash-attn"]


class RunSettings(Frozen):
    dir: Text | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0


class TrainSettings(Frozen):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = 10
    global_batch: PositiveInt = 128
    # Left unset, it is the largest that divides a rank's share of the batch, up to `max_micro_batch`.
    micro_batch: PositiveInt | None = None
    max_micro_batch: PositiveInt = 16
    # Action noises for each sample, which share its video pass.
    action_draws: Annotated[int, Field(ge=1, le=64)] = 1
    precision: Literal["fp32", "bf16", "fp8"] = "bf16"
    lr: PositiveFloat = 1e-4
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    weight_decay: NonNegativeFloat = 0.01
    warmup_share: Proportion = 0.05
    final_lr_share: Proportion = 0.01
    clip: PositiveFloat = 1.0
    activation_checkpointing: bool = False
    compile: bool | None = None  # left unset, blocks are compiled on a GPU only
    attention: AttentionBackend = "auto"
    objective: Text = "flow"
    objective_args: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)
    callbacks: CommaList[Text] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give one of train.steps and train.epochs")
        if self.attention != "auto" and self.precision == "fp32":
            raise ValueError(f"train.attention={self.attention} has no float32 kernels; use auto, or bf16")
        return self

    @property
    def weights(self) -> Literal["fp32", "bf16"]:
        """The type of the working weights and activations. FP8 is only inside matrix products."""
        return "fp32" if self.precision == "fp32" else "bf16"


class ParallelSettings(Frozen):
    zero: Annotated[int, Field(ge=0, le=3)] = 2
    tensor: PositiveInt = 1
    offload: bool = False  # the optimizer's state and step, to the CPU
    bucket: PositiveInt = 200_000_000  # values reduced or gathered at once
    # A rank that makes no progress for this long is taken as hung.
    timeout_minutes: PositiveFloat = 30


class LaunchSettings(Frozen):
    # On this machine, or on each node. Left unset, it is one for each GPU, or 1.
    processes: PositiveInt | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"


class CheckpointSettings(Frozen):
    every: PositiveInt = 2000
    keep: PositiveInt = 3


class ValidationSettings(Frozen):
    every: NonNegativeInt = 1000  # 0: only when training ends
    windows: PositiveInt = 256


class WandbSettings(Frozen):
    mode: Literal["disabled", "offline", "online"] = "disabled"
    project: Text = "wamkit"
    entity: Text | None = None


class Settings(Frozen):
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

    def __eq__(self, other: object) -> bool:
        # pydantic would also compare `_chosen_keys`, but who chose a value makes no difference to a run.
        return isinstance(other, Settings) and dict(self) == dict(other)

    @model_validator(mode="after")
    def _check(self) -> Self:
        sizes = {"heads": self.model.heads, "ffn": self.model.ffn, "action_ffn": self.model.action_ffn}
        for name, size in sizes.items():
            if size % self.parallel.tensor:
                fits = [n for n in range(1, self.model.heads + 1) if not any(s % n for s in sizes.values())]
                raise ValueError(
                    f"parallel.tensor={self.parallel.tensor} does not divide model.{name}={size}; use {format_list(fits)}"
                )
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
        return self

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

    def compiles_on(self, device_type: str) -> bool:
        model = self.model
        # ZeRO packs all weights end to end, and compiled GPU code takes every layer's to be aligned like the first's.
        split = (size // self.parallel.tensor for size in (model.ffn, model.action_ffn, model.heads * model.head_dim))
        is_aligned = not any(size % 8 for size in (model.width, model.action_width, *split))
        if self.train.compile is None:
            # Each rank compiles alone, and nothing makes the compiler keep two independent sums in the same order.
            return device_type == "cuda" and is_aligned and self.parallel.tensor == 1
        if self.train.compile and device_type == "cuda" and not is_aligned:
            raise UserError("on a GPU, train.compile needs each rank's share of every width to be a multiple of 8")
        return self.train.compile
