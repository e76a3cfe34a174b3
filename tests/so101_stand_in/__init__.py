"""Motors and cameras for LeRobot's own SO-101 drivers. LeRobot imports this, in its environment, as a plugin."""

import json
import os
import time
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
from lerobot.robots.so_follower import so_follower
from lerobot.teleoperators.so_leader import so_leader


def bus(motors, read, write=None):
    def connected(state):
        return lambda *_, **__: setattr(made, "is_connected", state)

    made = MagicMock(motors=motors, is_connected=False, connect=connected(True), disconnect=connected(False))
    made.sync_read = lambda *_, **__: read()
    made.sync_write = lambda _, goals, **__: write(goals)
    return made


def follower_bus(motors, **_):
    """Joint n starts at 10 n, and reaches each goal at once. The goals are written to $GOALS."""
    pose = {name: 10.0 * number for number, name in enumerate(motors)}

    def write(goals):
        pose.update(goals)
        with Path(os.environ["GOALS"]).open("a") as log:
            print(json.dumps(goals), file=log)

    return bus(motors, pose.copy, write)


def leader_bus(motors, **_):
    return bus(motors, lambda: {name: 10 * n + 4 * np.sin(4 * time.monotonic() + n) for n, name in enumerate(motors)})


class Camera:
    is_connected = False

    def __init__(self, config):
        self.height, self.width = config.height, config.width
        self.frame = np.load(os.environ["FRAME"])

    def connect(self):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def read_latest(self):
        return self.frame.copy()


so_follower.SerialMotorsBus = follower_bus
so_follower.make_cameras_from_configs = lambda configs: {name: Camera(config) for name, config in configs.items()}
so_leader.SerialMotorsBus = leader_bus
