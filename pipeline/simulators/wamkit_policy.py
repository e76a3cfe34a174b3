"""A policy for RoboTwin 2.0's script/eval_policy.py, which asks `wam serve` for its actions.

Copy this file into RoboTwin's policy/ folder. RoboTwin has a Python of its own, so nothing of wamkit is imported.
"""

import os
from contextlib import ExitStack
from typing import Any

import msgpack
import numpy as np
from websockets.sync.client import connect

CAMERAS = ("head_camera", "left_camera", "right_camera")  # The server knows these names for the paper's cameras.
PAPER_SETTINGS = {"seed": 42, "replan": 24}  # RoboTwin starts its scenes from `seed`.


class RoboTwinClient:
    """A connection to `wam serve`, made from the `args` in RoboTwin's configuration file and command line."""

    def __init__(self, args: dict[str, Any]) -> None:
        self.address = args.get("server", "ws://127.0.0.1:8000")
        self.replan = int(args.get("replan", 24))
        self.name = args["ckpt_setting"]
        self.seed = int(args["seed"])
        self.is_paper = args.get("protocol") == "paper"
        if args.get("protocol") not in (None, "default", "paper"):
            raise SystemExit(f"protocol should be default or paper, not {args['protocol']}")
        if self.is_paper and {"seed": self.seed, "replan": self.replan} != PAPER_SETTINGS:
            raise SystemExit(f"`protocol: paper` needs {PAPER_SETTINGS}")
        self.episodes = 0
        self.chunks = 0
        self.server: Any = None
        self._stack = ExitStack()
        self.reconnect()

    def reconnect(self) -> None:
        """Opens a new connection, and checks that the server has the model under whose name the results are filed."""
        self._stack.close()
        key = os.environ.get("WAM_API_KEY")
        headers = {"Authorization": f"Api-Key {key}"} if key else None
        self.server = self._stack.enter_context(connect(self.address, additional_headers=headers, proxy=None))
        metadata = self._receive()
        if metadata.get("preset") != "plain" or metadata.get("action_dim") != 14:
            raise SystemExit(f"{self.address} should be `wam serve`, with no --preset, of a model with 14 actions")
        if not 1 <= self.replan <= metadata["action_horizon"]:
            raise SystemExit(f"replan should be from 1 to {metadata['action_horizon']}, not {self.replan}")
        # RoboTwin files its results under this name, and `wam eval` finds a model's own by it.
        name = metadata["model_id"] + ("-paper" if self.is_paper else "")
        if name != self.name:
            raise SystemExit(f"for the model at {self.address}, give --ckpt_setting {name}")

    def act(self, observation: dict[str, Any], instruction: str) -> np.ndarray:
        """Returns the next `replan` actions for RoboTwin's `observation`."""
        self.chunks += 1
        request = {
            "images": {name: _pack_array(observation["observation"][name]["rgb"]) for name in CAMERAS},
            "state": _pack_array(np.asarray(observation["joint_action"]["vector"], np.float32)),
            "prompt": str(instruction),
            "seed": int(np.random.default_rng([self.seed, self.episodes, self.chunks]).integers(2**31)),
        }
        if self.is_paper:  # The paper gives every chunk the same noise.
            request.update(seed=self.seed, noise="torch")
        self.server.send(msgpack.packb(request))
        actions = self._receive()["actions"]
        return np.frombuffer(actions[b"data"], actions[b"dtype"]).reshape(actions[b"shape"])[: self.replan].copy()

    def _receive(self) -> dict[str, Any]:
        answer = self.server.recv(timeout=600)
        if isinstance(answer, str):
            raise SystemExit(f"{self.address} answers: {answer}")
        return msgpack.unpackb(answer)


def _pack_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def get_model(args: dict[str, Any]) -> RoboTwinClient:
    """Connects to the server. RoboTwin calls this once, with its configuration."""
    return RoboTwinClient(args)


def reset_model(model: RoboTwinClient) -> None:
    """Begins a new episode. RoboTwin calls this before each one."""
    model.episodes += 1
    model.chunks = 0
    # Between episodes RoboTwin may plan for minutes, and a server drops a client that misses its pings.
    model.reconnect()


def eval(env: Any, model: RoboTwinClient, observation: dict[str, Any]) -> None:
    """Plays a whole chunk in `env`, since RoboTwin renders before every call."""
    for action in model.act(observation, env.get_instruction()):
        env.take_action(action, action_type="qpos")
        if env.eval_success or env.take_action_cnt >= env.step_lim:
            return
