"""The settings of `wam eval`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from wamkit.configs.base import CommaList, Frozen
from wamkit.configs.spec import HORIZON

PAPER_SEED = 42
# `paper-like` has the seed, replanning and instructions of `paper`, with wamkit's own noise and any MuJoCo.
EvalProtocol = Literal["default", "paper", "paper-like"]
EXECUTION_OPTIONS = ("workers", "timeout", "jobs", "videos")


class EvalSettings(Frozen):
    # Which episodes run; each benchmark has its own defaults. They do not change what happens in an episode.
    tasks: CommaList[str] = ()
    groups: CommaList[str] = ()
    trials: Annotated[int, Field(ge=1, le=10_000)] | None = None
    # What happens in one.
    protocol: EvalProtocol = "default"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    replan: Annotated[int, Field(ge=1, le=HORIZON)] = 10
    max_steps: PositiveInt | None = None
    # How they run.
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    timeout: PositiveFloat = 600
    jobs: PositiveInt = 8
    videos: Annotated[int, Field(ge=0, le=10_000)] = 0

    @property
    def follows_paper(self) -> bool:
        return self.protocol != "default"

    @property
    def rules(self) -> dict[str, object]:
        return self.model_dump(include={"protocol", "replan", "max_steps"}) | {"seed": self.first_seed}

    @property
    def first_seed(self) -> int:
        return PAPER_SEED if self.follows_paper else self.seed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.follows_paper and self.model_fields_set & {"seed", "replan", "max_steps"}:
            raise ValueError(f"--protocol {self.protocol} fixes --seed, --replan and --max-steps; leave them out")
        return self
