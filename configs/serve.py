"""The settings of `wam serve`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from wamkit.configs.base import CommaList, Frozen, Text

API_KEY = "WAM_API_KEY"  # in the environment, since other users of a machine can read a command line

Preset = Literal["plain", "libero", "aloha"]


class ServeSettings(Frozen):
    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    preset: Text = "plain"
    # For requests that have none.
    prompt: str | None = None
    seed: NonNegativeInt | None = None
    # What the client calls the model's cameras, in their order.
    cameras: CommaList[str] | None = None
    # Of an ALOHA: its frames before the client pads them, and the arm pose in which the stock recorder starts a demo.
    camera_size: tuple[PositiveInt, PositiveInt] = (480, 640)
    reset_pose: tuple[float, ...] = (0, -0.96, 1.16, 0, -0.3, 0)
    max_batch: Annotated[int, Field(ge=1, le=256)] = 8
    max_clients: PositiveInt = 256
    max_message_mb: PositiveInt = 32  # five 1080p frames

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.preset != "aloha" and self.model_fields_set & {"camera_size", "reset_pose"}:
            raise ValueError("--camera-size and --reset-pose are for --preset aloha; add that, or leave them out")
        return self
