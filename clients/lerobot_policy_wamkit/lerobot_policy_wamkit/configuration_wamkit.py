"""The `--policy.*` options, and what LeRobot must know of the served model."""

import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig, parser
from lerobot.utils.constants import ACTION

from lerobot_policy_wamkit.batches import STATE, image_key
from wamkit_client import ChunkClient, ClientError
from wamkit_client.chunk_client import DEFAULT_URL

CANNOT_TRAIN = "this policy only runs a served model; train one with `wam train`"
DEFAULT_ACTION_STEPS = 10
ROLLOUT_FPS = 30  # This is the default of `lerobot-rollout --fps`.


@PreTrainedConfig.register_subclass("wamkit")
@dataclass
class WamkitConfig(PreTrainedConfig):
    """Creating it asks the server about its model, since LeRobot checks the robot before it makes the policy.

    Args:
        url: The address of `wam serve`. Its key is read from `WAM_API_KEY`, since LeRobot logs these options.
        n_action_steps: The actions that are used of each chunk, except in real-time chunking. The default is 10, or
            the whole of a shorter chunk.
        timeout: The seconds to wait for the connection, and for each chunk.
    """

    url: str = DEFAULT_URL
    n_action_steps: int | None = None
    timeout: float = 30
    device: str | None = "cpu"
    push_to_hub: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        # `lerobot-rollout` insists on a path, though the weights are with the server.
        self.pretrained_path: Path = self.pretrained_path or Path("wam-serve")
        with closing(self.connect()) as server:
            metadata = server.metadata
        _check_rate(server.fps)
        # LeRobot reads these three by name. They are not fields, so that no option can contradict the model.
        self.chunk_size = server.horizon
        self.rtc_training_max_delay = server.max_delay
        self.action_feature_names = _joint_order(metadata)

        # The server takes frames of any size.
        self.input_features = {
            image_key(name): PolicyFeature(FeatureType.VISUAL, (3, 0, 0)) for name in metadata["cameras"]
        }
        if metadata["state_dim"]:
            self.input_features[STATE] = PolicyFeature(FeatureType.STATE, (metadata["state_dim"],))
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, (metadata["action_dim"],))}
        if self.n_action_steps is None:
            self.n_action_steps = min(DEFAULT_ACTION_STEPS, self.chunk_size)
        if not 1 <= self.n_action_steps <= self.chunk_size:
            raise ClientError(f"--policy.n_action_steps should be 1 to {self.chunk_size}, not {self.n_action_steps}")

    def connect(self) -> ChunkClient:
        """Returns a new connection to the server."""
        return ChunkClient(self.url, timeout=self.timeout)

    def validate_features(self) -> None:
        """Does nothing, since the features come from the server."""

    def get_optimizer_preset(self) -> NoReturn:
        """Refuses `lerobot-train`."""
        raise ClientError(CANNOT_TRAIN)

    def get_scheduler_preset(self) -> None:
        """Returns None, since the policy is not trained here."""

    @property
    def observation_delta_indices(self) -> None:
        """The model reads only the current observation."""

    @property
    def action_delta_indices(self) -> list[int]:
        """The ticks of a chunk's actions, from the observation's."""
        return list(range(self.chunk_size))

    @property
    def reward_delta_indices(self) -> None:
        """The model reads no rewards."""


def _joint_order(metadata: dict[str, Any]) -> list[str] | None:
    """Returns the names by which LeRobot orders both a robot's state and its actions."""
    actions = metadata.get("action_names")
    state = metadata.get("state_names")
    if actions and state and actions != state and set(actions) == set(state):
        raise ClientError(
            f"LeRobot has one order of joints, and this model has the state {state} and actions {actions}"
        )
    return actions or None


def _check_rate(model_fps: float) -> None:
    """Refuses to drive a real robot at another rate than its demos. LeRobot tells a policy nothing of its `--fps`."""
    # A simulator has a rate of its own, which LeRobot enforces.
    if parser.parse_arg("robot.type") in (None, "sim"):
        return
    fps = float(parser.parse_arg("fps") or ROLLOUT_FPS)
    if not math.isclose(fps, model_fps, rel_tol=0.01):
        raise ClientError(f"this model's actions are for {model_fps:g} Hz, not {fps:g}; give --fps={model_fps:g}")
