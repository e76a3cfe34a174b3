"""The `prepare` settings: how sources become shards."""

from collections.abc import Sequence
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_serializer, model_validator

from wamkit.configs.base import CommaList, Frozen, Text
from wamkit.configs.model import WAN
from wamkit.configs.spec import PATCH, SPACE_FACTOR, Tile

PROMPT = "A video recorded from a robot's point of view executing the following instruction: {task}"
NONE = "none"  # in place of a camera or column: there is none
MAX_SIDE = 4096

Side = Annotated[int, Field(gt=0, le=MAX_SIDE)]


class SourceSettings(Frozen):
    """How a source is read. They are set for all sources under `prepare`, or for some under `prepare.sources`."""

    name: Text | None = None
    reader: Text | None = None
    # The source's cameras to use, in the order of the tiles.
    cameras: CommaList[str] | None = None
    # The columns that are joined into the action and into the state.
    action: CommaList[str] | None = None
    state: CommaList[str] | None = None
    # What each of their values is called, in the source's order, in place of the source's own names.
    action_names: CommaList[Text] | None = None
    state_names: CommaList[Text] | None = None
    # Accept values that look like a glitch, or like other units than the other sources'.
    trust_values: bool = False
    # For episodes that have none of their own.
    instruction: str | None = None
    task: Text | None = None
    # Of files that state none, and of the shards when there are only clips.
    fps: PositiveFloat | None = None
    stride: PositiveInt = 1  # frames from one window's start to the next
    clip_camera: Text | None = None  # the tile that plain videos fill; the first if unset
    swap_red_blue: bool = False
    # Height and width to which frames are resized before they are resized to their tile, as in Fast-WAM's training.
    resize_first: Annotated[CommaList[Side], Field(min_length=2, max_length=2)] | None = None
    # How a LeRobot video's frames meet the rows. `strict` wants their number and rate to agree.
    match_frames: Literal["strict", "order", "timestamp"] = "strict"


class PrepareSettings(SourceSettings):
    # `tiny`, a Hub name, or a local folder with `vae`, `text_encoder` and `tokenizer`.
    encoders: Text = WAN
    # Without `tiles`, the cameras go side by side, each at `tile_height` × `tile_width`.
    tiles: tuple[Tile, ...] | None = None
    tile_height: PositiveInt = 224
    tile_width: PositiveInt = 224
    prompt: str = PROMPT
    text_len: PositiveInt = 128
    # By a source's name or URL, or by a folder above it.
    sources: dict[str, SourceSettings] = {}  # noqa: RUF012 (pydantic copies it)
    skip_broken: bool = False
    part_windows: PositiveInt = 1024  # a part is what one process does at a time, and what a kill loses

    def tiles_for(self, cameras: Sequence[str]) -> tuple[Tile, ...]:
        """Returns `tiles` if they are set, and otherwise one tile for each of `cameras`, side by side."""
        if self.tiles:
            return self.tiles
        return tuple(
            Tile(camera=camera, height=self.tile_height, width=self.tile_width, left=index * self.tile_width)
            for index, camera in enumerate(cameras)
        )

    @field_serializer("sources")
    def _only_what_was_set(self, sources: dict[str, SourceSettings]) -> dict[str, Any]:
        # Saved and read again, a default would count as set, and override the value for all sources.
        return {key: value.model_dump(exclude_unset=True) for key, value in sources.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "{task}" not in self.prompt:
            raise ValueError("prepare.prompt must hold {task}, which stands for the instruction")
        if self.tiles == ():
            raise ValueError("prepare.tiles is empty; list the tiles, or set it to null")
        tiles = self.tiles_for(["any camera"])
        height, width = max(t.top + t.height for t in tiles), max(t.left + t.width for t in tiles)
        token = SPACE_FACTOR * PATCH
        if height % token or width % token or max(height, width) > MAX_SIDE:
            keys = "prepare.tiles" if self.tiles else "prepare.tile_height and prepare.tile_width"
            raise ValueError(f"{keys} give {height}×{width} pixels; use multiples of {token}, up to {MAX_SIDE}")
        for a, b in combinations(tiles, 2):
            beside = a.left >= b.left + b.width or b.left >= a.left + a.width
            if a.camera == b.camera or not (beside or a.top >= b.top + b.height or b.top >= a.top + a.height):
                raise ValueError(
                    f"prepare.tiles: {a.camera} and {b.camera} overlap or share a name; set `top` and `left`"
                )
        return self
