"""The `model` settings: sizes, and the paradigm as a row of numbers."""

from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wamkit.configs.base import Proportion, StoredRecord, Text

WAN = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
SIZES = ("layers", "heads", "head_dim", "width", "ffn", "action_width", "action_ffn", "freq_dim")


class Paradigm(NamedTuple):
    """The four values in which the paradigms differ. The rest of the code reads these, never a paradigm's name."""

    sees_future: bool  # whether actions attend to the future tokens
    p: float  # the chance that a training sample's future is pure noise
    video_weight: float
    video_steps: int  # video passes for each action chunk


class Architecture(StoredRecord):
    """The model settings that are stored with the weights. The defaults are Simple-WAM's."""

    OPTIONAL: ClassVar[tuple[str, ...]] = ("max_delay",)

    paradigm: Literal["simple", "explicit", "latent"] = Field(
        default="simple",
        description="How the actions use the future. In `simple` (Simple-WAM) they read a future that is left as "
        "noise, in `explicit` (FastWAM-Joint) the future is denoised along with them, and in `latent` (Fast-WAM) they "
        "read only the current frame.",
    )
    p: Proportion | None = Field(
        default=None,
        description="The probability that a training sample's future is pure noise (τ-mixing). If it is unset, it is "
        "0.5 for `simple` with `model.future=noise`, and otherwise 0.",
    )
    video_weight: NonNegativeFloat | None = Field(
        default=None,
        description="The weight of the video loss, beside a weight of 1 for the action loss. If it is unset, it is 3 "
        "for `simple`, and otherwise 1.",
    )
    video_steps: PositiveInt | None = Field(
        default=None,
        description="The number of passes of the video expert for each chunk of actions. If it is unset, it is "
        "`model.action_steps` for `explicit`, and otherwise 1.",
    )
    future: Literal["noise", "zeros", "queries"] = Field(
        default="noise",
        description="What the actions read in place of the future frames. `noise` is what the paradigm gives them. "
        "`zeros` and `queries` (learned values) are the paper's ablations, and take about twice the arithmetic to "
        "train.",
    )
    action_steps: PositiveInt = Field(
        default=10, description="The number of denoising steps that turn noise into a chunk of actions."
    )
    max_delay: NonNegativeInt = Field(
        default=0,
        description="The longest delay, in actions, that the model learns to bridge for real-time chunking. Each "
        "training sample is given from 0 to this many of its first actions, and learns to continue from them.",
    )
    video_shift: PositiveFloat = Field(
        default=5.0,
        description="The shift of the video's noise schedule. A larger shift puts more training samples and sampling "
        "steps at high noise.",
    )
    action_shift: PositiveFloat = Field(default=5.0, description="The shift of the actions' noise schedule.")
    round_times: bool = Field(
        default=False,
        description="Whether the time t = 1000·τ that the experts receive is rounded to bf16, as it was for the "
        "released checkpoints.",
    )
    layers: PositiveInt = Field(default=30, description="The number of transformer blocks in each expert.")
    heads: PositiveInt = Field(
        default=24, description="The number of attention heads, which is the same in both experts."
    )
    head_dim: PositiveInt = Field(
        default=128,
        description="The size of each attention head. It must split into three even parts, as 32, 48 and 128 do.",
    )
    width: PositiveInt = Field(default=3072, description="The hidden size of the video expert.")
    ffn: PositiveInt = Field(default=14336, description="The inner size of the video expert's feed-forward layers.")
    action_width: PositiveInt = Field(default=1024, description="The hidden size of the action expert.")
    action_ffn: PositiveInt = Field(
        default=4096, description="The inner size of the action expert's feed-forward layers."
    )
    freq_dim: PositiveInt = Field(
        default=256, description="The size of the sinusoidal embedding of the noise level. It must be even."
    )

    @property
    def row(self) -> Paradigm:
        """The values of the named paradigm, with any that these settings give in their place."""
        row = {
            "simple": Paradigm(sees_future=True, p=0.5, video_weight=3.0, video_steps=1),
            "explicit": Paradigm(sees_future=True, p=0.0, video_weight=1.0, video_steps=self.action_steps),
            "latent": Paradigm(sees_future=False, p=0.0, video_weight=1.0, video_steps=1),
        }[self.paradigm]
        if self.future != "noise":
            # τ-mixing is for actions that read a noised future, and these never do.
            row = row._replace(p=0.0)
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
    """The model's paradigm and sizes, and the weights that training starts from."""

    OPTIONAL = ()  # A run's settings list every key, since a resume compares them one by one.

    init: Text | None = Field(
        default=WAN,
        description="The weights to start from: Wan2.2, or a wamkit model, run, checkpoint or milestone to fine-tune, "
        "as a Hub name, a folder or a URL. With `null`, training starts from random weights.",
    )
    freeze_video: bool = Field(
        default=False,
        description="Whether to train only the action expert. The video expert, and the state encoder that feeds it, "
        "stay as they start.",
    )
    lora_rank: NonNegativeInt = Field(
        default=0,
        description="Above 0, the video expert is frozen and trained through LoRA adapters of this rank. The action "
        "expert is still trained in full.",
    )
    lora_alpha: PositiveFloat | None = Field(
        default=None,
        description="The LoRA adapters are scaled by this value over their rank. If it is unset, it equals the rank.",
    )

    @model_validator(mode="after")
    def _check_freezing(self) -> Self:
        if not self.freeze_video:
            return self
        if self.init is None:
            raise ValueError("model.freeze_video would freeze random weights; give model.init")
        if self.lora_rank:
            raise ValueError("model.lora_rank trains the video expert, and model.freeze_video does not; choose one")
        if self.future == "queries":
            raise ValueError("model.future=queries learns through the video expert; leave out model.freeze_video")
        return self

    @property
    def architecture(self) -> Architecture:
        """These settings without those that only say how training starts."""
        return Architecture(**self.model_dump(include=set(Architecture.model_fields)))
