"""A robot's client for `wam serve`. It needs Python 3.10, and neither wamkit nor PyTorch.

wamkit installs this same folder as `wamkit.client`, so that the server and the robot share one wire format, and
neither package depends on the other. That is why the imports here are relative.
"""

from .errors import ClientError, OutOfActions, ServerLost

__all__ = ["ClientError", "OutOfActions", "ServerLost"]
