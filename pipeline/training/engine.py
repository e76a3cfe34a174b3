"""The model and its optimizer inside DeepSpeed. Import this after `join_ranks`, which chooses DeepSpeed's device."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from datetime import timedelta
from io import StringIO
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero
from torch import Tensor, nn

from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.configs.train import TrainSettings
from wamkit.pipeline.model.batch import Batch, Noise, to_device
from wamkit.pipeline.model.block import Block, CrossAttentionKV
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.factory import build_model
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import WeightInfo, stored_shapes, weight_table
from wamkit.pipeline.training.checked_objective import LossFunction, set_up_objective
from wamkit.pipeline.training.deepspeed_setup import (
    choose_overflow_check,
    compiler_disabled,
    deepspeed_config,
    partition,
    start_deepspeed,
)
from wamkit.pipeline.training.ranks import Ranks
from wamkit.pipeline.training.schedule import Batching
from wamkit.pipeline.training.sharded_state import ShardedState


class Engine:
    """One rank's share of the model and of AdamW, in any ZeRO stage and tensor layout. All ranks must make one.

    Tensors go in and out whole and under their stored names, so nothing outside this class knows the layout. The
    weights are zero until `load` has been called.

    Attributes:
        stage: The stage that DeepSpeed runs.
        shapes: The shape of each trained tensor, by its stored name.
        frozen_shapes: The same for the tensors that LoRA or `model.freeze_video` freezes.
    """

    imagines = True  # whether validation draws the imagined future

    def __init__(self, spec: ModelSpec, settings: Settings, batching: Batching, ranks: Ranks) -> None:
        self.spec = spec
        self.ranks = ranks
        self.batching = batching
        config = deepspeed_config(settings, batching, ranks.device)
        self.stage = config["zero_optimization"]["stage"]
        self.action_draws = settings.train.action_draws
        self.compiled = settings.compiles_on(ranks.device.type)
        self.objective = set_up_objective(settings, spec, ranks)
        self.model = build_model(settings, spec, ranks.device)
        table = weight_table(self.model)
        self._trained = [weight for weight in table if not weight.frozen]
        self._frozen = [weight for weight in table if weight.frozen]

        start_deepspeed()
        with redirect_stdout(StringIO()):  # ZeRO 3 prints its buffer sizes.
            self._initialize(settings, config)
        self.shapes = stored_shapes(self._trained)
        self.frozen_shapes = stored_shapes(self._frozen)
        self._state = ShardedState(self.adam, self.stage, ranks)
        if not settings.parallel.offload:
            choose_overflow_check(self._engine.optimizer, self.stage, ranks.tensor_size)
        self._grad_norm: float | None = None
        self._updated: torch.cuda.Event | None = None
        self.adam.register_step_pre_hook(self._before_update)

    @property
    def acting_model(self) -> WorldActionModel:
        """The model whose actions validation checks."""
        return self.model

    def _trained_module(self) -> nn.Module:
        """Returns the module that DeepSpeed is given. It holds every trained parameter."""
        return self.model

    def _trained_parameters(self) -> list[tuple[nn.Parameter, WeightInfo]]:
        """Returns each trained parameter, with a weight in it that tells its expert and whether it is split."""
        return [(self.model.get_parameter(weight.name), weight) for weight in self._trained]

    def _initialize(self, settings: Settings, config: dict[str, Any]) -> None:
        """Splits, allocates and compiles the model, and hands it to DeepSpeed with its optimizer."""
        groups = None
        if self.ranks.tensor_size > 1:
            from wamkit.pipeline.training import tensor_parallel  # megatron-core takes seconds to import.

            timeout = timedelta(minutes=settings.parallel.timeout_minutes)
            groups = tensor_parallel.start_groups(self.ranks.tensor_size, timeout)
            tensor_parallel.split_model(self.model, self._trained + self._frozen, self.ranks.tensor_size)
        self._allocate(config, groups, settings.parallel.bucket)
        if groups:
            tensor_parallel.mark_split(self._trained_parameters())
        if self.compiled:
            compile_blocks(self.model)
        self.adam = self._make_adam(settings.train)
        # DeepSpeed would spend 3 s of every start on loading the compiler, for an optimizer that we do not use.
        with nullcontext() if self.compiled else compiler_disabled():
            self._engine, *_ = deepspeed.initialize(None, self._trained_module(), self.adam, config=config, mpu=groups)

    def _allocate(self, config: dict[str, Any], groups: Any, bucket: int) -> None:
        """Gives the parameters memory one layer at a time, so that under ZeRO 3 no rank ever holds the whole model."""
        layers = [module for module in self.model.modules() if isinstance(module, Block | CrossAttentionKV)]
        for layer in [*layers, self.model]:
            self._allocate_module(layer)
            if self.stage == 3:
                partition(layer, config, groups)
        if self.stage == 3:
            # A layer's weights are gathered together, outside its compiled graph.
            zero.set_z3_leaf_modules(self.model, [Block, CrossAttentionKV])

    def _allocate_module(self, root: nn.Module) -> None:
        for module in root.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.is_meta:
                    zeros = torch.zeros(parameter.shape, dtype=parameter.dtype, device=self.ranks.device)
                    setattr(module, name, nn.Parameter(zeros, parameter.requires_grad))

    def _make_adam(self, train: TrainSettings) -> torch.optim.AdamW:
        # Experts of one rate share a group, since ZeRO gives each group buffers and kernels of its own.
        by_factor = defaultdict(list)
        for parameter, weight in self._trained_parameters():
            by_factor[train.rate_factors[weight.expert]].append(parameter)
        groups = [{"params": parameters, "rate_factor": factor} for factor, parameters in by_factor.items()]
        return torch.optim.AdamW(groups, train.lr, (train.beta1, train.beta2), 1e-8, train.weight_decay, fused=True)

    def _before_update(self, *_: Any) -> None:
        # DeepSpeed has just waited for the norm. Reading it any later would also wait for the update and the
        # all-gather, during which the host can log this step and queue the next.
        if self._grad_norm is None:
            owner = self._engine.optimizer if self.stage else self._engine
            self._grad_norm = float(owner._global_grad_norm)
        if not math.isfinite(self._grad_norm):
            self.adam.zero_grad()  # ZeRO skips such a step by itself, but the plain engine does not.

    def forward(self, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        """Returns the objective's losses on one micro-batch, by name."""
        if self.stage == 3 and self._updated:
            # Stage 3 gathers weights on a stream of its own, which does not wait for the update that writes them.
            self._updated.synchronize()
            self._updated = None
        return self._losses(self.objective, batch, noise)

    def _losses(self, objective: LossFunction, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        return objective(self._engine, batch, noise)

    def backward(self, loss: Tensor, last: bool) -> None:
        """Accumulates the gradient of a micro-batch's mean `loss`. After a step's `last` one, call `update`."""
        self._engine.set_gradient_accumulation_boundary(last)
        # A loss that is not finite spoils the gradient on purpose, so that every rank skips the step.
        self._engine.backward(loss * torch.where(loss.isfinite(), 1.0, math.nan))
        if not last:
            self._engine.step()  # This only counts the micro-batch.

    def update(self, lr: float) -> float:
        """Updates each expert at its multiple of the rate `lr`. Returns the gradient's norm, or inf for a skip."""
        for group in self.adam.param_groups:
            group["lr"] = lr * group["rate_factor"]
        self._grad_norm = None
        self._engine.step()
        if self.ranks.device.type == "cuda":
            self._updated = torch.cuda.current_stream().record_event()
        if self._grad_norm is None or not math.isfinite(self._grad_norm):
            return math.inf
        return self._grad_norm

    def load_frozen(self, tensors: Iterator[Tensor]) -> None:
        """Sets the frozen weights, which have no masters or moments, from `tensors` in the order of `frozen_shapes`."""
        for weight in self._frozen:
            parameter = self.model.get_parameter(weight.name)
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.data.copy_(self._next_piece(weight, tensors))
            self.ranks.heartbeat()

    def load(self, tensors: dict[str, Iterator[Tensor]], updates: int) -> None:
        """Sets the trained weights, and on a resume Adam's state. All ranks must call it.

        Args:
            tensors: For `weights`, and on a resume for each of Adam's moments, whole tensors in the order of `shapes`.
            updates: How many updates Adam has made.
        """
        self._set_tensors("weights", tensors["weights"])
        self._take_empty_step()
        for kind in sorted(tensors.keys() - {"weights"}):
            self._set_tensors(kind, tensors[kind])
        for state in self.adam.state.values():
            state["step"].fill_(updates)

    def _take_empty_step(self) -> None:
        """Makes Adam's state and copies the masters to the working weights, in a way that works at every ZeRO stage."""
        batch, noise = synthetic_batch(self.spec, self.batching.micro_batch, draws=self.action_draws)
        batch, noise = to_device(batch, self.ranks.device), to_device(noise, self.ranks.device)
        self.backward(0 * self._empty_step_losses(batch, noise)["total"].mean(), last=True)
        if self.update(lr=0) != 0:
            raise RuntimeError("the step that loads the weights was not taken")
        if self.stage in (1, 2):
            # DeepSpeed links Adam's state to the weights after the first group's step, when the second has none yet.
            self._engine.optimizer._hp_optimizer_states_linked = False
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _empty_step_losses(self, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        # The working weights may still be zero, where the run's own objective need not have a finite gradient.
        return self._losses(FlowLoss(self.spec.architecture), batch, noise)

    def _next_piece(self, weight: WeightInfo, tensors: Iterator[Tensor]) -> Tensor:
        """Takes the stored parts of `weight` from `tensors`, and returns this tensor-parallel rank's piece of it."""
        parts = [next(tensors) for _ in weight.parts]
        return weight.from_parts(parts, self.ranks.tensor_rank, self.ranks.tensor_size)

    def _set_tensors(self, kind: str, tensors: Iterator[Tensor]) -> None:
        for parameter, weight in self._trained_parameters():
            self._state.set(parameter, kind, self._next_piece(weight, tensors))
            self.ranks.heartbeat()

    def gather(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """Yields the stored name and a whole float32 copy of each tensor of that `kind`. All ranks must call it."""
        for weight, piece in zip(self._trained, self._own_pieces(kind), strict=True):
            pieces = [piece]
            if self.ranks.tensor_size > 1 and weight.split_axis is not None:
                from wamkit.pipeline.training.tensor_parallel import gather_pieces

                pieces = gather_pieces(piece)
            yield from zip(weight.parts, weight.to_parts(pieces), strict=True)
            self.ranks.heartbeat()

    def _own_pieces(self, kind: str) -> Iterator[Tensor]:
        """Yields this tensor-parallel rank's piece of each trained tensor of that `kind`."""
        for parameter, _ in self._trained_parameters():
            yield self._state.get(parameter, kind)

    def close(self) -> None:
        """Frees what DeepSpeed holds."""
        self._engine.destroy()
