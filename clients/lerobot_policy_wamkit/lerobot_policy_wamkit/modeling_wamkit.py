"""A LeRobot policy with no weights, which gets its chunks from `wam serve`."""

import weakref
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy
from lerobot.policies.chunk import ChunkPolicySpec, ExecutionMode
from torch import Tensor

from lerobot_policy_wamkit.batches import split_batch
from lerobot_policy_wamkit.configuration_wamkit import CANNOT_TRAIN, WamkitConfig
from wamkit_client import ClientError


class WamkitPolicy(PreTrainedPolicy):
    """Takes and returns values in the robot's own units, since the server does the normalising.

    Its calls wait for the server. With `--inference.type=rtc`, LeRobot makes them in the background.
    """

    config_class = WamkitConfig
    name = "wamkit"

    def __init__(self, config: WamkitConfig, **_: Any) -> None:
        super().__init__(config)
        self._server = config.connect()
        weakref.finalize(self, self._server.close)  # LeRobot never closes a policy.
        self._action_queue: deque[Tensor] = deque()  # LeRobot empties it by this name when the task changes.

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: WamkitConfig | None = None, **_: Any
    ) -> Self:
        """Returns the policy for `config`, or else for the `config.json` at the path. It loads no weights."""
        return cls(config or PreTrainedConfig.from_pretrained(pretrained_name_or_path)).eval()

    def reset(self) -> None:
        """Drops the actions that are left from the last episode."""
        self._action_queue.clear()

    def select_action(self, batch: dict[str, Any]) -> Tensor:
        """Returns the next actions as [batch, action size]. Once in `n_action_steps` calls, it waits for a chunk."""
        if not self._action_queue:
            self._action_queue.extend(self.predict_action_chunk(batch)[:, : self.config.n_action_steps].unbind(1))
        return self._action_queue.popleft()

    def predict_action_chunk(
        self, batch: dict[str, Any], inference_delay: int | None = 0, prev_chunk_left_over: Tensor | None = None
    ) -> Tensor:
        """Returns a chunk for each observation in `batch`, as [batch, chunk size, action size].

        Args:
            batch: LeRobot's observations, with their `task`.
            inference_delay: How many of the actions that are left will be executed before the chunk arrives.
            prev_chunk_left_over: Those that are left, as [rows, action size], with or without a batch axis first.
        """
        metadata = self._server.metadata
        observations = split_batch(batch, metadata["cameras"], has_state=metadata["state_dim"] > 0)
        prefixes: list[np.ndarray | None] = [None] * len(observations)
        if inference_delay and prev_chunk_left_over is not None:
            left_over = prev_chunk_left_over.expand(len(observations), -1, -1)
            prefixes = list(left_over[:, :inference_delay].numpy(force=True))
        chunks = [self._server.submit(*seen, prefix) for seen, prefix in zip(observations, prefixes, strict=True)]
        return torch.from_numpy(np.stack([self._server.result(chunk) for chunk in chunks]))

    def supports_rtc(self) -> bool:
        """Returns whether the model was trained with `model.max_delay`."""
        return self._server.max_delay > 0

    def chunk_inference_spec(self) -> ChunkPolicySpec:
        """Returns LeRobot's description of the chunks, without guided real-time chunking, which needs gradients."""
        spec = super().chunk_inference_spec()
        return replace(spec, modes=tuple(mode for mode in spec.modes if mode is not ExecutionMode.RTC_GUIDED))

    def init_rtc_processor(self) -> None:
        """Names the remedy for LeRobot's default mode of real-time chunking. LeRobot calls it before it connects."""
        if self.config.rtc_config.mode != "trained":
            raise ClientError("this model learned real-time chunking in training; give --inference.rtc.mode=trained")

    def forward(self, batch: dict[str, Tensor]) -> NoReturn:
        """Refuses to compute a loss."""
        raise ClientError(CANNOT_TRAIN)

    def get_optim_params(self) -> NoReturn:
        """Refuses to be trained."""
        raise ClientError(CANNOT_TRAIN)
