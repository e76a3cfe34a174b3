"""The settings of `wam eval`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from wamkit.configs.base import CommaList, Frozen
from wamkit.configs.errors import UserError

PAPER_SEED = 42
DEFAULT_REPLAN = 10
EvalProtocol = Literal["default", "paper", "paper-like"]
# These options say how episodes are run, and change no result.
EXECUTION_OPTIONS = ("workers", "timeout", "jobs", "videos")


class EvalSettings(Frozen):
    """The options of `wam eval`: which episodes are played, what happens in each, and how they are run."""

    tasks: CommaList[str] = Field(
        default=(),
        description="The tasks to play, or `all`. In LIBERO, the name of a suite stands for all of its tasks. Each "
        "benchmark has its own default.",
    )
    groups: CommaList[str] = Field(
        default=(),
        description="The groups of episodes to play, such as kinds of perturbation, or `all`. Each benchmark has its "
        "own default.",
    )
    trials: Annotated[int, Field(ge=1, le=10_000)] | None = Field(
        default=None,
        description="The number of episodes of each task in each group. Each benchmark has its own default.",
    )
    protocol: EvalProtocol = Field(
        default="default",
        description="With `paper`, the seed, noise, replanning, instructions and MuJoCo version are those of "
        "Simple-WAM's evaluation. `paper-like` has its seed, replanning and instructions, with wamkit's own noise and "
        "any MuJoCo.",
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(
        default=0, description="The seed of the scenes and of the policy's noise."
    )
    replan: PositiveInt = Field(
        default=DEFAULT_REPLAN,
        description="The number of actions of each chunk that are executed before the policy is asked again. If it "
        "is unset, a shorter chunk is executed whole.",
    )
    delay: NonNegativeInt = Field(
        default=0,
        description="The number of steps that each chunk takes to arrive, during which the robot goes on with the "
        "chunk before. A model with a `max_delay` is sent those actions, and continues from them.",
    )
    max_steps: PositiveInt | None = Field(
        default=None,
        description="If it is set, episodes end after this many steps, which may not be more than the benchmark's own "
        "limit.",
    )
    workers: Annotated[int, Field(ge=1, le=256)] | None = Field(
        default=None,
        description="The number of simulators that run at once. If it is unset, there is one for each core, up to 8.",
    )
    timeout: PositiveFloat = Field(
        default=600, description="The number of seconds after which a silent simulator or policy is taken to have hung."
    )
    jobs: PositiveInt = Field(
        default=8, description="The number of jobs in the Slurm array, when the evaluation is queued with `--cluster`."
    )
    videos: Annotated[int, Field(ge=0, le=10_000)] = Field(
        default=0, description="The number of episodes for which what the policy saw is kept as an MP4 file."
    )

    @property
    def follows_paper(self) -> bool:
        """Whether the protocol is `paper` or `paper-like`."""
        return self.protocol != "default"

    @property
    def rules(self) -> dict[str, object]:
        """The options that decide what happens in an episode. Episodes can be pooled only if these agree."""
        return self.model_dump(include={"protocol", "replan", "delay", "max_steps"}) | {"seed": self.first_seed}

    @property
    def first_seed(self) -> int:
        """The seed in effect, which the paper's protocols fix."""
        return PAPER_SEED if self.follows_paper else self.seed

    def for_horizon(self, horizon: int) -> Self:
        """Returns the settings for a policy that gives `horizon` actions at a time, or raises `UserError`."""
        usable = horizon - self.delay
        is_chosen = self.follows_paper or "replan" in self.model_fields_set
        if self.replan > usable >= max(self.delay, 1) and not is_chosen:
            return self.model_copy(update={"replan": usable})
        self.require_horizon(horizon)
        return self

    def require_horizon(self, horizon: int) -> None:
        """Raises a `UserError` if a robot would run out of actions with chunks of `horizon`."""
        usable = horizon - self.delay
        if self.replan <= usable:
            return
        if usable < self.delay:
            remedy = f"use --delay {horizon // 2} or less"
        else:
            remedy = "leave out --protocol" if self.follows_paper else f"use --replan {usable} or less"
        late = f" after the {self.delay} that arrive too late" if self.delay else ""
        raise UserError(
            f"the policy gives {horizon} actions at a time, and {self.replan} would be executed{late}; {remedy}"
        )

    def require_max_delay(self, max_delay: int) -> None:
        """Raises a `UserError` if a model takes too short a prefix for the delay, which would pass for a fair trial."""
        if 0 < max_delay < self.delay:
            raise UserError(
                f"--delay {self.delay} is more than the model's max_delay; use --delay {max_delay} or less, "
                f"or fine-tune it with model.max_delay={self.delay}"
            )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.follows_paper and self.model_fields_set & {"seed", "replan", "max_steps"}:
            raise ValueError(f"--protocol {self.protocol} fixes --seed, --replan and --max-steps; leave them out")
        if self.delay > self.replan:
            raise ValueError(
                f"a robot waits for one chunk at a time, so --delay {self.delay} needs --replan {self.delay} or more; "
                "both count the simulator's steps"
            )
        return self
