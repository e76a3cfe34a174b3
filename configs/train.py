"""The `train` settings: the length of training, the batch, the optimizer and the objective."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from wamkit.configs.base import CommaList, Frozen, Proportion, Text

Beta = Annotated[float, Field(ge=0, lt=1)]
AttentionBackend = Literal["auto", "cudnn", "flash", "flash-attn"]


class TrainSettings(Frozen):
    """The length of training, the batch, the optimizer, and how each step is computed."""

    steps: PositiveInt | None = Field(
        default=None, description="The number of optimizer steps. Giving it unsets `train.epochs`."
    )
    epochs: PositiveFloat | None = Field(
        default=10,
        description="The number of passes over the training windows, which may be a fraction. Giving it unsets "
        "`train.steps`.",
    )
    global_batch: PositiveInt = Field(
        default=128, description="The number of samples in each optimizer step, whatever the number of GPUs."
    )
    micro_batch: PositiveInt | None = Field(
        default=None,
        description="The number of samples in one forward pass on one rank. If it is unset, it is the largest that "
        "divides a rank's share of the global batch, up to `train.max_micro_batch`.",
    )
    max_micro_batch: PositiveInt = Field(
        default=16,
        description="The largest micro-batch that is chosen when `train.micro_batch` is unset. Lower it if the GPU "
        "runs out of memory.",
    )
    action_draws: Annotated[int, Field(ge=1, le=64)] = Field(
        default=1,
        description="The number of action noises for each sample. They share the sample's one pass of the video "
        "expert, and the action loss is their mean.",
    )
    precision: Literal["fp32", "bf16", "fp8"] = Field(
        default="bf16",
        description="The type of the working weights. `fp8` is `bf16` with the video expert's matrix products in FP8. "
        "Master weights and gradient sums are always float32.",
    )
    lr: PositiveFloat = Field(default=1e-4, description="The peak learning rate of AdamW.")
    video_lr: PositiveFloat | None = Field(
        default=None,
        description="The peak learning rate of the video expert. If it is unset, it is `train.lr`.",
    )
    action_lr: PositiveFloat | None = Field(
        default=None,
        description="The peak learning rate of the action expert and the state encoder. If it is unset, it is "
        "`train.lr`.",
    )
    schedule: Literal["cosine", "constant", "wsd"] = Field(
        default="cosine",
        description="What the learning rate does after the warm-up. `cosine` decays it over the rest of the run, "
        "`constant` keeps it, and `wsd` (warm-up, stable, decay) keeps it and then decays it linearly.",
    )
    decay_share: Proportion = Field(
        default=0.1,
        description="The share of the steps, at the end, over which the `wsd` schedule decays.",
    )
    beta1: Beta = Field(default=0.9, description="AdamW's decay rate for the mean of the gradients.")
    beta2: Beta = Field(default=0.95, description="AdamW's decay rate for the mean of the squared gradients.")
    weight_decay: NonNegativeFloat = Field(default=0.01, description="AdamW's weight decay.")
    warmup_share: Proportion = Field(
        default=0.05, description="The share of the steps over which the learning rate rises linearly to its peak."
    )
    final_lr_share: Proportion = Field(
        default=0.01,
        description="The share of its peak to which the `cosine` and `wsd` schedules take the learning rate.",
    )
    clip: PositiveFloat = Field(
        default=1.0, description="The largest norm of the gradient. A larger gradient is scaled down to it."
    )
    activation_checkpointing: bool = Field(
        default=False,
        description="Whether each block is run again in the backward pass instead of keeping its activations. This "
        "saves memory and costs time.",
    )
    compile: bool | None = Field(
        default=None,
        description="Whether the blocks are compiled with `torch.compile`. If it is unset, they are compiled on a "
        "GPU, unless a rank's share of some width is not a multiple of 8.",
    )
    attention: AttentionBackend = Field(
        default="auto",
        description="The attention kernels on a GPU. `auto` lets PyTorch choose among its fused kernels, `cudnn` and "
        "`flash` are two of those, and `flash-attn` is the package of that name.",
    )
    objective: Text = Field(
        default="flow",
        description="The training objective: a registered name, or `module:Name` for a class of your own "
        "(docs/extending.md). `flow` is flow matching on the video and the actions.",
    )
    objective_args: dict[str, JsonValue] = Field(
        default={},
        description="The keyword arguments of the objective's class, as in `{weight: 0.1}`. Those that a preset gives "
        "to the same objective stay, unless you name them or give `{}`.",
    )
    callbacks: CommaList[Text] = Field(
        default=(),
        description="The callbacks that are told of each step, validation and checkpoint. Each is a registered name, "
        "or `module:Name` for a class of your own (docs/extending.md).",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give one of train.steps and train.epochs")
        if self.attention != "auto" and self.precision == "fp32":
            raise ValueError(f"train.attention={self.attention} has no float32 kernels; use auto, or bf16")
        if self.schedule == "wsd" and not self.decay_share:
            raise ValueError("train.decay_share=0 leaves train.schedule=wsd no decay; use train.schedule=constant")
        if self.schedule == "wsd" and self.warmup_share + self.decay_share > 1:
            raise ValueError("train.warmup_share and train.decay_share add up to more than the whole run; lower one")
        return self

    @property
    def rate_factors(self) -> dict[str, float]:
        """The learning rates of the `video` expert and the `action` expert, as multiples of `lr`."""
        return {"video": (self.video_lr or self.lr) / self.lr, "action": (self.action_lr or self.lr) / self.lr}

    @property
    def weights(self) -> Literal["fp32", "bf16"]:
        """The type of the working weights and activations. FP8 is only inside matrix products."""
        return "fp32" if self.precision == "fp32" else "bf16"
