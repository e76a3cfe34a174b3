"""The `prepare` settings: how sources become shards."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_serializer, model_validator

from wamkit.configs.base import CommaList, Frozen, Text
from wamkit.configs.model import WAN
from wamkit.configs.spec import PATCH, SPACE_FACTOR, TIME_FACTOR, Tile, image_size_of

PROMPT = "A video recorded from a robot's point of view executing the following instruction: {task}"
NONE = "none"  # It stands in place of a camera or a column, to say that there is none.
MAX_SIDE = 4096
MAX_COPIES = 64
MAX_HORIZON = 1024
MAX_VIDEO_FRAMES = 121  # the longest video that Wan2.2 makes

Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]


class SourceSettings(Frozen):
    """How a source is read. Set these for all sources under `prepare`, or for some under `prepare.sources`."""

    name: Text | None = Field(
        default=None,
        description="The name by which splits and weights refer to the source. If it is unset, the source is named "
        "after its folder.",
    )
    robot: Text | None = Field(
        default=None,
        description="The name of the robot that recorded the source. If it is unset, sources that agree in "
        "their action and state values, cameras and frame rate are one robot, which is named after the first of them.",
    )
    reader: Text | None = Field(
        default=None,
        description="The reader of the source's format: `lerobot`, `hdf5`, `clips`, another registered name, or "
        "`module:Name` for a class of your own (docs/extending.md). If it is unset, the format is recognised from "
        "the source's files.",
    )
    cameras: CommaList[str] | None = Field(
        default=None,
        description="The source's cameras to use, in the order of the tiles; `none` leaves a tile grey. If it is "
        "unset, cameras are matched to the tiles by name.",
    )
    action: CommaList[str] | None = Field(
        default=None,
        description="The columns that are joined, in order, into the action; `none` uses the source as video without "
        "actions. If it is unset, the format's usual columns are used.",
    )
    state: CommaList[str] | None = Field(
        default=None,
        description="The columns that are joined, in order, into the state; `none` means that there is no state. If "
        "it is unset, the format's usual columns are used.",
    )
    action_names: CommaList[Text] | None = Field(
        default=None,
        description="The name of each action value, in the source's order. These replace any names that the source "
        "has.",
    )
    state_names: CommaList[Text] | None = Field(
        default=None,
        description="The name of each state value, in the source's order. These replace any names that the source has.",
    )
    trust_values: bool = Field(
        default=False,
        description="Whether to accept action or state values that look like a glitch or seem to be in other units "
        "than the other sources', and to thin actions that look like changes.",
    )
    instruction: str | None = Field(
        default=None, description="The instruction for episodes that have none of their own."
    )
    task: Text | None = Field(
        default=None,
        description="The task of the source's episodes, by which few-shot and held-out splits group them. If it is "
        "unset, it is the file's own task, or else each episode's first instruction.",
    )
    fps: PositiveFloat | None = Field(
        default=None,
        description="The frame rate of files that do not state one, before any thinning, and of the shards when all "
        "sources are plain videos. Demos are never resampled.",
    )
    stride: PositiveInt = Field(
        default=1, description="The number of frames from the start of one window to the start of the next."
    )
    thin: PositiveInt = Field(
        default=1,
        description="Keeps only every so many frames of the demos, which lowers their frame rate by this factor. It is "
        "right only where actions are absolute targets, not changes.",
    )
    augment: bool = Field(
        default=False,
        description="Whether to crop, turn and recolour each window's images at random before they are encoded. Every "
        "eighth window stays clean, and validation uses only those.",
    )
    copies: Annotated[int, Field(ge=1, le=MAX_COPIES)] = Field(
        default=1,
        description="How many differently augmented copies of each window to store. An epoch takes one of them.",
    )
    clip_camera: Text | None = Field(
        default=None, description="The camera whose tile plain videos fill. If it is unset, they fill the first tile."
    )
    swap_red_blue: bool = Field(
        default=False,
        description="Whether to exchange the red and blue channels, for a recorder that stored BGR images.",
    )
    resize_first: Annotated[CommaList[Side], Field(min_length=2, max_length=2)] | None = Field(
        default=None,
        description="A height and a width to which frames are resized before they are resized to their tile, as in "
        "Fast-WAM's training on RoboTwin. A policy always resizes only once.",
    )
    match_frames: Literal["strict", "order", "timestamp"] = Field(
        default="strict",
        description="How the frames of a LeRobot video are matched to its rows. `strict` and `order` give row i frame "
        "i, and need as many frames as rows; `strict` also needs their rates to agree. `timestamp` gives each row the "
        "frame nearest to its time.",
    )


class PrepareSettings(SourceSettings):
    """How `wam prepare` turns sources into shards."""

    encoders: Text = Field(
        default=WAN,
        description="The frozen video and text encoders: `tiny`, a Hub name, or a local folder that holds `vae`, "
        "`text_encoder` and `tokenizer`.",
    )
    tiles: tuple[Tile, ...] | None = Field(
        default=None,
        description="Where each camera goes in the one image that the model sees. Each tile has a `camera`, a "
        "`height` and a `width`, and may have a `top` and a `left`, in pixels. If it is unset, the cameras of the "
        "first demos go side by side.",
    )
    tile_height: PositiveInt = Field(
        default=224,
        description="The height of each camera's tile when `prepare.tiles` is unset, in pixels. It must be a multiple "
        "of 32.",
    )
    tile_width: PositiveInt = Field(
        default=224,
        description="The width of each camera's tile when `prepare.tiles` is unset, in pixels. It must be a multiple "
        "of 32.",
    )
    horizon: Annotated[int, Field(ge=1, le=MAX_HORIZON)] = Field(
        default=32,
        description="The number of actions in a window, and so in each chunk that the policy gives.",
    )
    video_frames: Annotated[int, Field(le=MAX_VIDEO_FRAMES)] = Field(
        default=9,
        description="The number of video frames in a window, the current one included. It must be 5, 9, 13 and so on.",
    )
    frame_stride: Annotated[int, Field(ge=1, le=MAX_HORIZON // TIME_FACTOR)] | None = Field(
        default=None,
        description="The number of steps between a window's video frames. If it is unset, it is the smallest with "
        "which the frames span the horizon.",
    )
    prompt: str = Field(
        default=PROMPT,
        description="The text that the text encoder reads, in which `{task}` stands for the episode's instruction.",
    )
    text_len: PositiveInt = Field(
        default=128,
        description="The most tokens that a prompt may have. Longer prompts are cut, and counted in the summary.",
    )
    sources: dict[str, SourceSettings] = Field(
        default={},
        description="Settings for some sources only, by a source's name, its URL or a folder above it, as in `{clips: "
        "{stride: 4}}`. Each takes the keys from `prepare.name` to `prepare.match_frames`.",
    )
    skip_broken: bool = Field(
        default=False,
        description="Whether to leave out broken episodes and list them in the manifest. Otherwise a broken episode "
        "stops the job.",
    )
    part_windows: PositiveInt = Field(
        default=1024,
        description="The number of windows in a part. A process encodes one part at a time, so a killed process loses "
        "at most that much work.",
    )

    @property
    def window(self) -> dict[str, int]:
        """The shape of a window, as the fields of `Inputs`."""
        stride = self.frame_stride or math.ceil(self.horizon / (self.video_frames - 1))
        return {"horizon": self.horizon, "video_frames": self.video_frames, "frame_stride": stride}

    def tiles_for(self, cameras: Sequence[str]) -> tuple[Tile, ...]:
        """Returns `tiles` if they are set, and otherwise one tile for each of `cameras`, side by side."""
        if self.tiles:
            return self.tiles
        return tuple(
            Tile(camera=camera, height=self.tile_height, width=self.tile_width, left=index * self.tile_width)
            for index, camera in enumerate(cameras)
        )

    @field_serializer("sources")
    def _dump_only_set_fields(self, sources: dict[str, SourceSettings]) -> dict[str, Any]:
        # A default that was saved and read again would count as set, and would override the value for all sources.
        return {key: value.model_dump(exclude_unset=True) for key, value in sources.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "{task}" not in self.prompt:
            raise ValueError("prepare.prompt must hold {task}, which stands for the instruction")
        if self.tiles == ():
            raise ValueError("prepare.tiles is empty; list the tiles, or set it to null")
        if self.video_frames <= TIME_FACTOR or self.video_frames % TIME_FACTOR != 1:
            below = max(1, (self.video_frames - 1) // TIME_FACTOR) * TIME_FACTOR + 1
            raise ValueError(
                f"prepare.video_frames={self.video_frames} is not the current frame and groups of {TIME_FACTOR}, "
                f"as the VAE needs; use {below} or {below + TIME_FACTOR}"
            )
        self._check_tiles()
        return self

    def _check_tiles(self) -> None:
        tiles = self.tiles_for(["any camera"])
        height, width = image_size_of(tiles)
        token_side = SPACE_FACTOR * PATCH
        if height % token_side or width % token_side or max(height, width) > MAX_SIDE:
            keys = "prepare.tiles" if self.tiles else "prepare.tile_height and prepare.tile_width"
            raise ValueError(f"{keys} give {height}×{width} pixels; use multiples of {token_side}, up to {MAX_SIDE}")
        for first, second in combinations(tiles, 2):
            if first.camera == second.camera or first.overlaps(second):
                raise ValueError(
                    f"prepare.tiles: {first.camera} and {second.camera} overlap or share a name; set `top` and `left`"
                )
