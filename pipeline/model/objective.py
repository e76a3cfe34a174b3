"""The base class of training objectives. docs/extending/objectives.md shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from wamkit.configs.extensions import ExtensionPoint
from wamkit.configs.model import Architecture
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.batch import Batch, Noise

# This is `WorldActionModel.forward`: it takes noised latents and actions, their τ, the conditions and perhaps
# `is_prefix`, and returns the velocities of the future and of the actions.
ModelForward = Callable[..., tuple[Tensor, Tensor]]


class Objective(ABC):
    """What training minimises. To add a term to the usual loss, subclass `FlowLoss` instead.

    Every rank makes one objective. It may hold frozen tensors and modules, but nothing that needs training. The
    launchers also make one in order to check the settings, so leave costly work to `setup`.

    Args:
        architecture: The `model` settings. A subclass's further arguments come from `train.objective_args`.
    """

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

    def setup(self, spec: ModelSpec, device: torch.device) -> None:  # noqa: B027 (overriding it is optional)
        """Loads what the objective needs, such as a frozen teacher. Each rank calls it once, before the first step.

        Args:
            spec: The architecture, the sizes and names of the inputs, and the statistics that normalise them.
            device: This rank's device.
        """

    @abstractmethod
    def __call__(self, model: ModelForward, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        """Runs the model on one micro-batch, and returns its losses. Validation calls it too, without gradients.

        Args:
            model: The model's forward pass, which takes the arguments of `WorldActionModel.forward`.
            batch: The clean samples, on this rank's device.
            noise: The noise and τ of each sample. Take all randomness from here, so that the result depends neither
                on the number of ranks nor on where the run was resumed.

        Returns:
            Losses by name, each of shape [B], with the same names at every call. Training minimises the mean of
            `total`, which is logged as `loss`. Each of the others is only logged, as `loss_NAME`.
        """


OBJECTIVES: ExtensionPoint[Objective] = ExtensionPoint("wamkit.objectives", Objective)
