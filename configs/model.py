"""The `model` settings: sizes, and the paradigm as a row of numbers."""

from typing import Literal, NamedTuple, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wamkit.configs.base import Frozen, Proportion, Text

WAN = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
SIZES = ("layers", "heads", "head_dim", "width", "ffn", "action_width", "action_ffn", "freq_dim")


class Paradigm(NamedTuple):
    sees_future: bool  # whether actions attend to the future tokens
    p: float  # the chance that a training sample's future is pure noise
    video_weight: float
    video_steps: int  # video passes for each action chunk


class Architecture(Frozen):
    """What a trained model keeps of its settings. The defaults are Simple-WAM's."""

    paradigm: Literal["simple", "explicit", "latent"] = "simple"
    # Left unset, these three come from the paradigm.
    p: Proportion | None = None
    video_weight: NonNegativeFloat | None = None
    video_steps: PositiveInt | None = None
    # What the actions read in the future slots. The last two are the paper's ablations.
    future: Literal["noise", "zeros", "queries"] = "noise"

    action_steps: PositiveInt = 10
    video_shift: PositiveFloat = 5.0
    action_shift: PositiveFloat = 5.0
    # Whether the experts are told t = 1000·τ rounded to bf16, as the released checkpoints were.
    round_times: bool = False

    layers: PositiveInt = 30
    heads: PositiveInt = 24
    head_dim: PositiveInt = 128
    width: PositiveInt = 3072
    ffn: PositiveInt = 14336
    action_width: PositiveInt = 1024
    action_ffn: PositiveInt = 4096
    freq_dim: PositiveInt = 256

    @property
    def row(self) -> Paradigm:
        row = {
            "simple": Paradigm(sees_future=True, p=0.5, video_weight=3.0, video_steps=1),
            "explicit": Paradigm(sees_future=True, p=0.0, video_weight=1.0, video_steps=self.action_steps),
            "latent": Paradigm(sees_future=False, p=0.0, video_weight=1.0, video_steps=1),
        }[self.paradigm]
        if self.future != "noise":
            row = row._replace(p=0.0)  # Mixing is for actions that read a noised future, and these never do.
        return row._replace(**self.model_dump(include=set(Paradigm._fields), exclude_none=True))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.row.video_steps > self.action_steps:
            raise ValueError(f"model.video_steps={self.video_steps} exceeds model.action_steps={self.action_steps}")
        if self.row.video_steps > 1 and not self.row.sees_future:
            raise ValueError("a latent model never sees the future, so model.video_steps must be 1")
        if self.future != "noise" and (self.row.video_steps > 1 or not self.row.sees_future):
            raise ValueError(f"model.future={self.future} needs one video pass that actions read; use paradigm=simple")
        if self.head_dim % 2 or self.head_dim // 3 % 2:
            raise ValueError(f"model.head_dim={self.head_dim} does not cut into three even parts; use 32, 48 or 128")
        if self.freq_dim % 2:
            raise ValueError(f"model.freq_dim={self.freq_dim} must be even")
        return self


class ModelSettings(Architecture):
    # Wan2.2 or a model folder, as a Hub name or a URL; None starts from random weights.
    init: Text | None = WAN
    # Above 0, the video expert is frozen and trained through adapters of this rank, scaled by alpha / rank.
    lora_rank: NonNegativeInt = 0
    lora_alpha: PositiveFloat | None = None  # left unset, it is the rank

    @property
    def architecture(self) -> Architecture:
        return Architecture(**self.model_dump(include=set(Architecture.model_fields)))
