"""The settings of `wam serve`."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from wamkit.configs.base import CommaList, Frozen, Text


class ServeSettings(Frozen):
    """The options of `wam serve`: where it listens, which client it expects, and its limits."""

    host: Text = Field(
        default="127.0.0.1",
        description="The address to listen on. Any address but a loopback one needs `WAM_API_KEY` in the environment.",
    )
    port: Annotated[int, Field(ge=0, le=65535)] = Field(
        default=8000, description="The port to listen on. With 0, a free port is chosen."
    )
    preset: Text = Field(
        default="plain",
        description="The conventions of the robot's client: `plain`, `libero`, `aloha`, `droid`, another registered "
        "name, or `module:Name` for a class of your own (docs/extending.md).",
    )
    prompt: str | None = Field(default=None, description="The instruction for requests that have none.")
    seed: NonNegativeInt | None = Field(
        default=None,
        description="The seed of the noise for requests that have none. If it is unset, each such request gets new "
        "noise.",
    )
    cameras: CommaList[str] | None = Field(
        default=None, description="The client's names for the model's cameras, in the model's order."
    )
    camera_size: tuple[PositiveInt, PositiveInt] | None = Field(
        default=None,
        description="The height and width of the robot's frames before the client pads them. If it is unset, it is "
        "480×640 for `aloha` and 720×1280 for `droid`.",
    )
    reset_pose: tuple[float, ...] = Field(
        default=(0, -0.96, 1.16, 0, -0.3, 0),
        description="The six joint angles at which an ALOHA arm starts. The default is where the stock recorder "
        "starts a demo.",
    )
    max_batch: Annotated[int, Field(ge=1, le=256)] = Field(
        default=8, description="The most requests that the model answers together."
    )
    max_clients: PositiveInt = Field(default=256, description="The most connections that may be open at once.")
    max_message_mb: PositiveInt = Field(
        default=32,
        description="The size of the largest request, in megabytes; the default holds five 1080p frames. A larger "
        "request closes its connection.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.camera_size and self.preset not in ("aloha", "droid"):
            raise ValueError("--camera-size is for --preset aloha or droid; add one of those, or leave it out")
        if "reset_pose" in self.model_fields_set and self.preset != "aloha":
            raise ValueError("--reset-pose is for --preset aloha; add that, or leave it out")
        return self
