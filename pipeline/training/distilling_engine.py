"""The engine of `wam distill`. Beside the student it holds a teacher, and the student's moving average."""

import copy
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from wamkit.checkpoints.store import AVERAGE
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.batch import Batch, Noise
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.consistency import ConsistencyLoss, DistillationModels
from wamkit.pipeline.model.factory import build_model
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.training.engine import Engine
from wamkit.pipeline.training.extensions import load_objective
from wamkit.pipeline.training.flat_engine import FlatEngine
from wamkit.pipeline.training.ranks import Ranks
from wamkit.pipeline.training.schedule import Batching, uses_flat_weights
from wamkit.pipeline.training.teacher import TEACHER


def make_engine(spec: ModelSpec, settings: Settings, batching: Batching, ranks: Ranks) -> Engine:
    """Returns the engine that `settings` need. The arguments are those of `Engine`."""
    if uses_flat_weights(settings):
        return FlatEngine(spec, settings, batching, ranks)
    return (DistillingEngine if settings.distills else Engine)(spec, settings, batching, ranks)


class DistillingEngine(Engine):
    """An `Engine` whose `load` also takes the kinds `teacher` and `average`, and whose `gather` gives the second.

    Each rank holds both whole. It also has the student's whole working weights, so the average needs no traffic.
    """

    imagines = False  # The video expert is frozen, so every picture would be the teacher's.

    def __init__(self, spec: ModelSpec, settings: Settings, batching: Batching, ranks: Ranks) -> None:
        super().__init__(spec, settings, batching, ranks)
        loss = load_objective(settings)
        assert isinstance(loss, ConsistencyLoss)
        self.models = DistillationModels(self.model, self._frozen_copy(settings), self._frozen_copy(settings))
        loss.models = self.models
        self.objective = loss
        self._decay = loss.decay
        self._student = self._trained_part(self.model)
        self._working_average = self._trained_part(self.models.average)
        # An update changes the average by less than bf16 can hold. In a float32 run, these two lists are one.
        self._average = [weight.float() for weight in self._working_average]

    @property
    def acting_model(self) -> WorldActionModel:
        """The moving average, which is what is exported."""
        return self.models.average

    def _trained_module(self) -> nn.Module:
        return self.model.action

    def _frozen_copy(self, settings: Settings) -> WorldActionModel:
        """Returns a model with zeros in place of the student's trained weights, which shares all its other modules."""
        action = build_model(settings, self.spec, self.ranks.device).action.requires_grad_(False)
        del action.text_embedding, action.readers
        action.to_empty(device=self.ranks.device)
        for weight in action.parameters():
            weight.zero_()
        if self.compiled:
            compile_blocks(action)
        action.text_embedding = self.model.action.text_embedding
        action.readers = self.model.action.readers
        model = copy.copy(self.model)
        model._modules = model._modules | {"action": action}
        return model

    def _trained_part(self, model: WorldActionModel) -> list[Tensor]:
        return [model.get_parameter(weight.name) for weight in self._trained]

    def _empty_step_losses(self, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        return self.forward(batch, noise)

    def load(self, tensors: dict[str, Iterator[Tensor]], updates: int) -> None:
        """Loads as `Engine.load` does, and sets the teacher and the average too."""
        copies = {TEACHER: self._trained_part(self.models.teacher), AVERAGE: self._average}
        super().load({kind: values for kind, values in tensors.items() if kind not in copies}, updates)
        for kind, destinations in copies.items():
            for weight, destination in zip(self._trained, destinations, strict=True):
                destination.copy_(self._next_piece(weight, tensors[kind]))
                self.ranks.heartbeat()
        self._cast_average()

    def update(self, lr: float) -> float:
        """Updates the student as `Engine.update` does, and then the average, unless the step was skipped."""
        grad_norm = super().update(lr)
        if math.isfinite(grad_norm):
            with torch.no_grad():
                torch._foreach_mul_(self._average, self._decay)
                # `lerp` takes no mixed types, and a float32 copy of the student would not fit the plan.
                torch._foreach_add_(self._average, self._student, alpha=1 - self._decay)
            self._cast_average()
        return grad_norm

    def _cast_average(self) -> None:
        if self._average[0] is not self._working_average[0]:
            torch._foreach_copy_(self._working_average, self._average)

    def gather(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """Yields tensors as `Engine.gather` does, and those of the moving average for the kind `average`."""
        if kind != AVERAGE:
            yield from super().gather(kind)
            return
        for weight, average in zip(self._trained, self._average, strict=True):
            yield from zip(weight.parts, weight.to_parts([average]), strict=True)
            self.ranks.heartbeat()
