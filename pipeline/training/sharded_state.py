"""Reads and writes the float32 state that ZeRO shares out. Import this after `join_ranks`."""

import torch
from deepspeed import utils as zero
from torch import Tensor, nn
from torch.nn import functional as F

from wamkit.pipeline.training.ranks import Ranks


class ShardedState:
    """Each parameter's master weights and Adam's moments as whole tensors. All ranks must call each method together.

    A `kind` is `weights`, or the key of a moment in Adam's state.

    Args:
        adam: The optimizer that DeepSpeed was given.
        stage: The stage that DeepSpeed runs.
        ranks: The job's ranks.
    """

    def __init__(self, adam: torch.optim.AdamW, stage: int, ranks: Ranks) -> None:
        self._adam = adam
        self._stage = stage
        self._ranks = ranks

    def get(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """Returns the whole tensor of that `kind`, which without ZeRO is not a copy."""
        if self._stage == 0:
            return parameter.data if kind == "weights" else self._adam.state[parameter][kind]
        return zero.safe_get_full_optimizer_state(parameter, _state_key(kind))

    def set(self, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
        """Sets this rank's share of the tensor of that `kind`, from the whole `value`."""
        if self._stage == 0:
            self.get(parameter, kind).copy_(value)
        elif self._stage < 3:
            zero.safe_set_full_optimizer_state(parameter, value, _state_key(kind))
        else:
            # DeepSpeed's setter for whole tensors fails on a size that the ranks do not divide.
            padded = F.pad(value.flatten(), (0, -value.numel() % self._ranks.data_size))
            own_share = padded.chunk(self._ranks.data_size)[self._ranks.data_rank]
            zero.safe_set_local_optimizer_state(parameter, own_share, _state_key(kind))


def _state_key(kind: str) -> str | None:
    return None if kind == "weights" else kind
