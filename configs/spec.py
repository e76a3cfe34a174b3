"""What travels with shards and weights, so that acting prepares its inputs exactly as training did."""

from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from wamkit.configs.base import Frozen, StoredRecord
from wamkit.configs.model import Architecture

LATENT_CHANNELS = 48
SPACE_FACTOR = 16  # pixels to a latent cell, along each side
TIME_FACTOR = 4  # video frames to a latent frame, after the first
PATCH = 2  # latent cells to a token, along each side
TOKEN_SIZE = LATENT_CHANNELS * PATCH * PATCH  # latent values in a video token
# An action or state value with a smaller range counts as constant. Stretching it would make sensor noise a signal.
MIN_RANGE = 1e-4
# The fields of `Inputs` that all robots of a run share. Each has the name of its `prepare` setting.
SHARED_INPUTS = ("prompt", "text_len", "horizon", "video_frames", "frame_stride")

Normalization = Literal["minmax", "meanstd", "quantile"]


class Tile(Frozen):
    """Where a camera goes in the one image that the model sees, in pixels."""

    camera: str
    height: PositiveInt
    width: PositiveInt
    top: NonNegativeInt = 0
    left: NonNegativeInt = 0

    def overlaps(self, other: "Tile") -> bool:
        """Returns whether this tile shares a pixel with `other`."""
        shares_columns = self.left < other.left + other.width and other.left < self.left + self.width
        shares_rows = self.top < other.top + other.height and other.top < self.top + self.height
        return shares_columns and shares_rows


def image_size_of(tiles: Sequence[Tile]) -> tuple[int, int]:
    """Returns the height and width of the smallest image that holds all `tiles`."""
    height = max(tile.top + tile.height for tile in tiles)
    width = max(tile.left + tile.width for tile in tiles)
    return height, width


class Encoders(Frozen):
    """The frozen video and text encoders. `name` is `tiny` or a Hub name, never a local path."""

    name: str
    # The hashes of the weights. They are None for encoders without weights, and unknown for an imported checkpoint.
    vae_hash: str | None = None
    text_hash: str | None = None

    def matches(self, other: "Encoders") -> bool:
        """Returns whether `other` are the same encoders: by their hashes if both have them, or else by name."""
        if self.vae_hash and other.vae_hash:
            return (self.vae_hash, self.text_hash) == (other.vae_hash, other.text_hash)
        return self.name == other.name


class Inputs(StoredRecord):
    """How images, an instruction and a state become the model's inputs."""

    OPTIONAL = ("horizon", "video_frames", "frame_stride", "canvas")

    tiles: tuple[Tile, ...]
    fps: PositiveFloat
    encoders: Encoders
    prompt: str  # `{task}` stands for the instruction
    text_len: PositiveInt
    text_dim: PositiveInt
    action_dim: NonNegativeInt  # 0 when no source has actions
    state_dim: NonNegativeInt  # 0 when no source has a state
    # The sources' name for each value. These are empty if the sources give no names.
    action_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()
    # The window: the actions in a chunk, and its video frames, which are t, t + frame_stride, and so on.
    horizon: PositiveInt = 32
    video_frames: PositiveInt = 9
    frame_stride: PositiveInt = 4
    # The height and width, in pixels, that a model shares among robots whose images differ in size. The latents of a
    # smaller image are padded to it with zeros, below and on the right. Shards never have one.
    canvas: tuple[PositiveInt, PositiveInt] | None = None

    @property
    def window(self) -> dict[str, int]:
        """The shape of a window, by the names of its `prepare` settings."""
        return {"horizon": self.horizon, "video_frames": self.video_frames, "frame_stride": self.frame_stride}

    def describe_window(self) -> str:
        """Returns the shape of a window in words."""
        return f"{self.horizon} actions and {self.video_frames} video frames at a stride of {self.frame_stride}"

    def size_of(self, part: str) -> int:
        """Returns the number of values in `part`, which is `action` or `state`."""
        return self.action_dim if part == "action" else self.state_dim

    def names_of(self, part: str) -> tuple[str, ...]:
        """Returns the names of the values in `part`, which is `action` or `state`."""
        return self.action_names if part == "action" else self.state_names

    @property
    def latent_frames(self) -> int:
        """The number of latent frames in a window, the current one included."""
        return (self.video_frames - 1) // TIME_FACTOR + 1

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width, in pixels, of the one image that holds all cameras."""
        return image_size_of(self.tiles)

    @property
    def latent_size(self) -> tuple[int, int]:
        """The height and width of the latents that the model reads: those of the canvas, or else of the image."""
        height, width = self.canvas or self.image_size
        return height // SPACE_FACTOR, width // SPACE_FACTOR

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """The frames, height and width of the latents of a window that the model reads."""
        return self.latent_frames, *self.latent_size


class Statistics(StoredRecord):
    """The range, mean and spread of each value of the action or the state, in the robot's own units."""

    OPTIONAL = ("q01", "q99")

    min: tuple[float, ...]
    max: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]  # `meanstd` divides by this. It may have been widened to fit rare values.
    # The 1st and 99th percentiles, which are measured only for `quantile`.
    q01: tuple[float, ...] = ()
    q99: tuple[float, ...] = ()


class RelativeActions(Frozen):
    """The action values that a model learns as their distance from the state at the start of the chunk."""

    action_values: tuple[NonNegativeInt, ...]  # their positions in the action
    state_values: tuple[NonNegativeInt, ...]  # for each, the position of the state value that is subtracted
    absolute: Statistics  # of the whole action, as it was recorded


class Scaling(StoredRecord):
    """How a model's actions and states are normalised, and the statistics that are used for it."""

    OPTIONAL = ("relative",)

    mode: Normalization
    action: Statistics  # of what the model learns, so of the relative values where there are some
    state: Statistics
    # Whether training normalises as Fast-WAM's code does, which clamps action targets. So did runs that lack the key.
    as_released: bool = True
    relative: RelativeActions | None = None

    @property
    def absolute_action(self) -> Statistics:
        """The statistics of the actions as they were recorded, and as a policy returns them."""
        return self.relative.absolute if self.relative else self.action


class RobotSpec(Frozen):
    """One of the robots of a model that was trained on several."""

    name: str
    inputs: Inputs
    scaling: Scaling


class ModelSpec(StoredRecord):
    """All that acting needs besides the weights. It holds no path, bucket name or token.

    A model of several robots lists them in `robots`. Its own `inputs` then have the largest action and state sizes
    among them, and its own `scaling` changes nothing. A model that has seen only video has an `action_dim` of 0.
    """

    OPTIONAL = ("robots",)

    architecture: Architecture
    inputs: Inputs
    scaling: Scaling
    robots: tuple[RobotSpec, ...] = ()

    @classmethod
    def of_robots(cls, architecture: Architecture, robots: Sequence[RobotSpec]) -> "ModelSpec":
        """Returns the spec of a model of `robots`, whose inputs all have one latent size. One gives an ordinary one."""
        first = robots[0]
        if len(robots) == 1:
            return cls(architecture=architecture, inputs=first.inputs, scaling=first.scaling)
        sizes = {key: max(getattr(robot.inputs, key) for robot in robots) for key in ("action_dim", "state_dim")}
        inputs = first.inputs.model_copy(update=sizes | {"action_names": (), "state_names": ()})
        return cls.unscaled(architecture, inputs).model_copy(update={"robots": tuple(robots)})

    def of_robot(self, index: int) -> "ModelSpec":
        """Returns the ordinary spec of robot number `index`. A model of one robot has only the number 0."""
        return self.of_robots(self.architecture, [self.robots[index]]) if self.robots else self

    @classmethod
    def unscaled(cls, architecture: Architecture, inputs: Inputs) -> "ModelSpec":
        """Returns a spec whose normalising changes nothing, for when only the sizes matter and there is no data."""
        scaling = Scaling(mode="minmax", action=_identity(inputs.action_dim), state=_identity(inputs.state_dim))
        return cls(architecture=architecture, inputs=inputs, scaling=scaling)


def _identity(size: int) -> Statistics:
    return Statistics(min=(-1,) * size, max=(1,) * size, mean=(0,) * size, std=(1,) * size)
