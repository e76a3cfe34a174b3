"""A robot's client for `wam serve`. It needs Python 3.10, and neither wamkit nor PyTorch.

wamkit installs this same folder as `wamkit.client`, so that the server and the robot share one wire format, and
neither package depends on the other. That is why the imports here are relative.
"""

from .chunk_client import ChunkClient
from .errors import ClientError, OutOfActions, ServerLost
from .robot_client import RobotClient

__all__ = ["ChunkClient", "ClientError", "OutOfActions", "RobotClient", "ServerLost"]
