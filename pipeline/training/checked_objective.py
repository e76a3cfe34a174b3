"""Runs an objective from outside wamkit, and turns its mistakes into errors before they can spoil a run."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.batch import Batch, Noise
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.objective import Objective
from wamkit.pipeline.training.extensions import UNTRAINED, load_objective, refuse_trainable_attributes
from wamkit.pipeline.training.ranks import Ranks

FIRST_NAMES = ("total", "video", "action")
RESERVED_NAMES = ("video_tau1", "video_noised")  # The trainer logs these as `loss_NAME` itself.
_FORWARD = inspect.signature(WorldActionModel.forward)

LossFunction = Callable[[nn.Module, Batch, Noise], dict[str, Tensor]]


def set_up_objective(settings: Settings, spec: ModelSpec, ranks: Ranks) -> LossFunction:
    """Returns the run's objective, ready for this rank's first step."""
    objective = load_objective(settings)
    objective.setup(spec, ranks.device)
    if type(objective) is FlowLoss:  # It needs no checks, so the default step pays for none.
        return objective
    return CheckedObjective(objective, f"train.objective={settings.train.objective}", ranks)


class CheckedObjective:
    """Calls an objective and checks its losses. The checks read no values, so they never wait for the GPU.

    Args:
        objective: The objective, already set up.
        choice: The setting that chose it. Errors begin with this.
        ranks: The job's ranks. All of them must make their first call together.
    """

    def __init__(self, objective: Objective, choice: str, ranks: Ranks) -> None:
        refuse_trainable_attributes(objective, choice)
        self._objective = objective
        self._choice = choice
        self._ranks = ranks
        self._names: list[str] | None = None
        self._graph_is_checked = False

    def __call__(self, model: nn.Module, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        """Returns the objective's losses, in an order that is the same on every rank."""
        outputs: list[Tensor] = []
        prefixes: list[Tensor | None] = []

        def forward(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            velocities = model(*args, **kwargs)
            prefixes.append(_FORWARD.bind(model, *args, **kwargs).arguments.get("is_prefix"))
            outputs.extend(velocity for velocity in velocities if velocity.requires_grad)
            return velocities

        returned = self._objective(forward, batch, noise)
        losses = {name: returned[name] for name in self._checked_names(returned)}
        for name, loss in losses.items():
            self._check_loss(name, loss, batch)
        if torch.is_grad_enabled():
            self._check_gradient(losses["total"], model, outputs)
            if noise.is_prefix is not None and all(prefix is None for prefix in prefixes):
                raise UserError(
                    f"{self._choice} never gives the model is_prefix=noise.is_prefix, so the model would not learn "
                    "what model.max_delay promises; give it, with clean actions in those rows, or model.max_delay=0"
                )
            # This gives a zero gradient to weights that the loss does not reach. ZeRO's stages would otherwise treat
            # them differently, and without ZeRO they would miss their weight decay.
            losses["total"] = losses["total"] + 0 * sum(output.sum() for output in outputs)
        return losses

    def _checked_names(self, losses: object) -> list[str]:
        if not isinstance(losses, Mapping) or "total" not in losses:
            raise UserError(f'{self._choice} must return a dict of losses by name, with the one to minimise as "total"')
        for name in losses:
            if not (isinstance(name, str) and re.fullmatch(r"\w+", name)):
                raise UserError(f"{self._choice} names a loss {name!r}; use letters, digits and underscores")
            if name in RESERVED_NAMES:
                raise UserError(f"{self._choice} names a loss {name}, but the metrics have a loss_{name}; rename it")
        names = [name for name in FIRST_NAMES if name in losses] + sorted(set(losses) - set(FIRST_NAMES))
        if self._names is None:
            self._names, *others = self._ranks.gather_objects(names)
            for rank, other in enumerate(others, 1):
                self._require_same_names(other, "on rank 0", f"on rank {rank}")
        self._require_same_names(names, "at first", "later")
        return names

    def _require_same_names(self, names: list[str], first_place: str, place: str) -> None:
        if names != self._names:
            raise UserError(
                f"{self._choice} returned the losses {format_list(self._names or [])} {first_place}, but "
                f"{format_list(names)} {place}; always return the same names, with zeros where one does not apply"
            )

    def _check_loss(self, name: str, loss: object, batch: Batch) -> None:
        size = len(batch.latents)
        if not isinstance(loss, Tensor):
            found = f"a {type(loss).__name__}"
        elif loss.shape != (size,) or not loss.is_floating_point() or loss.device != batch.latents.device:
            found = f"{loss.dtype} of shape {list(loss.shape)} on {loss.device}"
        else:
            return
        raise UserError(
            f"{self._choice} returned the loss {name} as {found}; each loss must be a floating-point tensor of shape "
            f"[{size}] on {batch.latents.device}, with one value for each sample, since the trainer takes the mean"
        )

    def _check_gradient(self, total: Tensor, model: nn.Module, outputs: list[Tensor]) -> None:
        if not (total.requires_grad and outputs):
            raise UserError(f"{self._choice} returned a total with no gradient; compute it from the model's outputs")
        if not self._graph_is_checked:
            # This also finds parameters that the objective makes late, or keeps outside its attributes.
            if _parameters_behind(total) - set(map(id, model.parameters())):
                raise UserError(f"{self._choice} uses trainable parameters outside the model. They {UNTRAINED}")
            self._graph_is_checked = True


def _parameters_behind(loss: Tensor) -> set[int]:
    """Returns the `id` of each parameter that a backward pass from `loss` would reach."""
    found = set()
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter):
            found.add(id(leaf))
        waiting += [earlier for earlier, _ in node.next_functions]
    return found
