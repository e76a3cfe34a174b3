"""The serve preset for openpi's DROID program, and the checks that a model speaks that program's units."""

import math
from collections.abc import Mapping
from typing import Any, override

import numpy as np

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.serve import ServeSettings
from wamkit.configs.spec import ModelSpec, Scaling, Statistics
from wamkit.data_prep.sources.base import same_rate
from wamkit.pipeline.inference.openpi_presets import PaddedPreset, resize_with_pad, split_images

JOINTS = 7
STATE_KEYS = {"observation/joint_position": JOINTS, "observation/gripper_position": 1}
# Velocities run from −1 to 1, and a joint that goes to and fro averages near 0. Joint 4's angle averages near −2.
MAX_MEAN_VELOCITY = 0.5
# Two of a Franka's joints bend only one way. These are their ranges in radians, by their position in the state.
ONE_WAY_JOINTS = {3: (-math.pi, 0), 5: (0, 4.6)}
GRIPPER_SLACK = 0.1  # A measured gripper reads a little past its ends.


class DroidPreset(PaddedPreset):
    """openpi's DROID program. It commands seven joint velocities and a gripper position, and takes exactly 10 steps.

    Raises:
        UserError: The model has another rate, or its training data was not in the program's units.
    """

    name = "droid"
    cameras = ("exterior_image_1_left", "wrist_image_left")
    camera_size = (720, 1280)
    action_dim = JOINTS + 1
    state_dim = JOINTS + 1
    action_horizon = 10
    fps = 15

    def __init__(self, spec: ModelSpec, settings: ServeSettings) -> None:
        super().__init__(spec, settings)
        # DROID turns each velocity into one step's change of angle, so at another rate the arm has another speed.
        if not same_rate(self.fps, spec.inputs.fps):
            raise UserError(
                f"openpi's DROID program runs at {self.fps:g} Hz, and this model at {spec.inputs.fps:g}; "
                "train on demos of the program's rate, without prepare.thin"
            )
        _check_actions(spec.scaling)
        if spec.inputs.state_dim:
            _check_state(spec.scaling.state)

    @override
    def decode_request(self, message: dict[str, Any]) -> dict[str, Any]:
        request = split_images(message, self.settings.cameras or self.cameras, STATE_KEYS)
        parts = {key: request.pop(key) for key in STATE_KEYS if key in request}
        if not self.spec.inputs.state_dim:
            return request
        if request.keys() & {"state", "observation/state"}:
            raise UserError(f"--preset {self.name} takes the state only as {format_list(STATE_KEYS)}")
        return request | {"state": np.concatenate([_values(key, parts[key]) for key in STATE_KEYS])}

    @classmethod
    @override
    def encode_request(cls, images: Mapping[str, np.ndarray], state: np.ndarray | None, prompt: str) -> dict[str, Any]:
        frames = {f"observation/{camera}": resize_with_pad(image) for camera, image in images.items()}
        parts = {} if state is None else dict(zip(STATE_KEYS, np.split(state, [JOINTS]), strict=True))
        return {**frames, **parts, "prompt": prompt}


def _values(key: str, sent: Any) -> np.ndarray:
    size = STATE_KEYS[key]
    try:
        # openpi's own server also takes the gripper as a bare number.
        return np.asarray(sent, np.float64).reshape(size)
    except (TypeError, ValueError):
        raise UserError(f"{key} should be {size} number{'s' * (size > 1)}") from None


def _check_actions(scaling: Scaling) -> None:
    """Sizes and names cannot tell velocities from positions, which the arm would take as full speed."""
    remedy = "train with --config droid, which reads action.joint_velocity and action.gripper_position"
    if scaling.relative:
        raise UserError(f"openpi's DROID program commands joint velocities, and relative actions are targets; {remedy}")
    for position, mean in enumerate(scaling.action.mean[:JOINTS]):
        if abs(mean) > MAX_MEAN_VELOCITY:
            raise UserError(
                f"openpi's DROID program commands joint velocities from −1 to 1, but this model's action value "
                f"{position} averages {mean:.3g}, as a position does; {remedy}"
            )
    _check_gripper("action", scaling.action, remedy)


def _check_state(state: Statistics) -> None:
    remedy = "train with --config droid, which reads the joint_position and gripper_position of observation.state"
    for position, (low, high) in ONE_WAY_JOINTS.items():
        if not low < state.mean[position] < high:
            raise UserError(
                f"openpi's DROID program sends a Franka's joint angles in radians, but this model's state value "
                f"{position} averages {state.mean[position]:.3g}, which that joint cannot reach; {remedy}"
            )
    _check_gripper("state", state, remedy)


def _check_gripper(part: str, statistics: Statistics, remedy: str) -> None:
    low, high = statistics.min[-1], statistics.max[-1]
    if low < -GRIPPER_SLACK or high > 1 + GRIPPER_SLACK:
        raise UserError(
            f"DROID's gripper runs from 0 (open) to 1 (closed), "
            f"but this model's last {part} value runs from {low:.3g} to {high:.3g}; {remedy}"
        )
