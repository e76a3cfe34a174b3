"""ZeRO 2 on a few flat parameters. Import this after `join_ranks`, which chooses DeepSpeed's device.

DeepSpeed's own stage 2 either all-reduces the gradients, which sends twice the bytes, or waits for the GPU at every
bucket. It also gathers the new weights while nothing else runs. Its stage 3 has a true reduce-scatter, and gathers each
layer while the one before it runs. So this engine uses stage 3, and has it keep the weights from the forward pass to
the backward pass. That takes the memory of stage 2.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from wamkit.pipeline.model.batch import Batch, Noise
from wamkit.pipeline.model.weights import WeightInfo
from wamkit.pipeline.training.checked_objective import LossFunction
from wamkit.pipeline.training.deepspeed_setup import partition
from wamkit.pipeline.training.engine import Engine
from wamkit.pipeline.training.flat_weights import FlatWeights, group_weights, layer_of


class FlatModel(nn.Module):
    """What DeepSpeed sees of a model: only its flat parameters. One call runs a whole objective.

    Each flat parameter is bound once in that call, however often the objective runs the model, and as late as it can
    be. The gathering of a layer then overlaps the layers before it, and so does the reduction of its gradient.

    Args:
        model: The model whose weights `flats` have taken.
        flats: The flat parameters.
    """

    def __init__(self, model: nn.Module, flats: list[FlatWeights]) -> None:
        super().__init__()
        self.flats = nn.ModuleList(flats)
        self._run_model: Callable[..., Any] = model.__call__  # As a submodule, it would get ZeRO's hooks.
        self._needed_first = []
        self._with_gradients = False
        for flat in flats:
            if any(layer_of(weight) is None for weight in flat.weights):
                self._needed_first.append(flat)
            else:
                for path in {".".join(weight.name.split(".")[:3]) for weight in flat.weights}:
                    model.get_submodule(path).register_forward_pre_hook(partial(self._bind, flat))

    def forward(self, objective: LossFunction, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        """Returns the losses of `objective`. Without gradients, the model can then be run until `unbind`."""
        self.unbind()
        self._with_gradients = torch.is_grad_enabled()
        for flat in self._needed_first:
            flat.bind()
        return objective(_Runner(self._run_model, self.flats), batch, noise)

    def unbind(self) -> None:
        """Takes all trained weights out of the model."""
        for flat in cast(list[FlatWeights], self.flats):
            if flat.is_bound:
                flat.unbind()

    def _bind(self, flat: FlatWeights, *_: Any) -> None:
        if not flat.is_bound:
            # An objective may first run the model without gradients or under `torch.func`, and then as usual.
            with (
                temporarily_clear_interpreter_stack(),
                torch.inference_mode(False),
                torch.set_grad_enabled(self._with_gradients),
            ):
                flat.bind()


class _Runner(nn.Module):
    """What an objective is given: it runs the model, and its parameters are the trained ones."""

    def __init__(self, run_model: Callable[..., Any], flats: nn.ModuleList) -> None:
        super().__init__()
        self.flats = flats
        self.forward = run_model


class FlatEngine(Engine):
    """An `Engine` for ZeRO 2 without offload. Frozen weights stay whole on each rank, and DeepSpeed never sees them."""

    def _trained_module(self) -> nn.Module:
        return self._flat_model

    def _allocate(self, config: dict[str, Any], groups: Any, bucket: int) -> None:
        ranks = self.ranks
        self._flats = []
        for weights in group_weights(self.model, self._trained, bucket, ranks.tensor_size > 1):
            self._flats.append(FlatWeights(self.model, weights, ranks.data_size, ranks.device))
            partition(self._flats[-1], config, groups)
        self._allocate_module(self.model)
        self._flat_model = FlatModel(self.model, self._flats)
        # Tensors come and go in this order, so that only one flat parameter is whole in float32 at a time.
        self._trained = [weight for flat in self._flats for weight in flat.weights]

    def _trained_parameters(self) -> list[tuple[nn.Parameter, WeightInfo]]:
        return [(flat.values, flat.weights[0]) for flat in self._flats]

    def _losses(self, objective: LossFunction, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        return self._engine(objective, batch, noise)

    def update(self, lr: float) -> float:
        """Updates the weights as `Engine.update` does."""
        self._flat_model.unbind()
        return super().update(lr)

    def _set_tensors(self, kind: str, tensors: Iterator[Tensor]) -> None:
        for flat in self._flats:
            values = flat.join(self._next_piece(weight, tensors) for weight in flat.weights)
            self._state.set(flat.values, kind, values)
            self.ranks.heartbeat()

    def _own_pieces(self, kind: str) -> Iterator[Tensor]:
        for flat in self._flats:
            yield from flat.split(self._state.get(flat.values, kind))
