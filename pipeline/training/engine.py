"""The model and its optimizer inside DeepSpeed. Import it after `join_ranks`, which chooses DeepSpeed's device."""

import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import redirect_stdout
from datetime import timedelta
from io import StringIO
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from deepspeed import utils as zero
from torch import Tensor, nn
from torch.nn import functional as F

from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.model.batch import Batch, Noise, to_device
from wamkit.pipeline.model.block import Block, CrossAttentionKV
from wamkit.pipeline.model.compile import compile_blocks
from wamkit.pipeline.model.factory import build_model
from wamkit.pipeline.model.loss import FlowLoss
from wamkit.pipeline.model.synthetic import synthetic_batch
from wamkit.pipeline.model.weights import Weight, stored_shapes, weight_table
from wamkit.pipeline.training.ranks import Ranks
from wamkit.pipeline.training.schedule import Batching, zero_stage


def deepspeed_config(settings: Settings, batching: Batching, device: torch.device) -> dict[str, Any]:
    parallel, on_gpu = settings.parallel, device.type == "cuda"
    sharding: dict[str, Any] = {
        "stage": zero_stage(settings, batching),
        "overlap_comm": on_gpu,
        "reduce_bucket_size": parallel.bucket,
        "allgather_bucket_size": parallel.bucket,
        "stage3_prefetch_bucket_size": parallel.bucket,
        "stage3_max_live_parameters": 4 * parallel.bucket,
        "stage3_max_reuse_distance": 4 * parallel.bucket,
        "stage3_param_persistence_threshold": parallel.bucket // 2000,
        "sub_group_size": 4 * parallel.bucket,
        # ZeRO 3's replacement for `F.linear` cannot be traced, and would break each block into dozens of graphs.
        "memory_efficient_linear": not settings.compiles_on(device.type),
    }
    if parallel.offload:
        sharding["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    return {
        "train_micro_batch_size_per_gpu": batching.micro_batch,
        "gradient_accumulation_steps": batching.accumulation,
        "gradient_clipping": settings.train.clip,
        "bf16": {"enabled": settings.train.weights == "bf16", "immediate_grad_update": True},
        # DeepSpeed's default is the weights' type, in which a long sum loses its small terms.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": sharding,
        "zero_force_ds_cpu_optimizer": False,
        # Its timer would wait for the GPU at every micro-batch.
        "timers": {"throughput": {"enabled": False}},
    }


class Engine:
    """Its weights are zero until `load` has been called."""

    def __init__(self, spec: ModelSpec, settings: Settings, batching: Batching, ranks: Ranks) -> None:
        self.spec, self.ranks, self.batching, self.stage = spec, ranks, batching, zero_stage(settings, batching)
        self.loss, self.draws = FlowLoss(spec.architecture), settings.train.action_draws
        self.compiled = settings.compiles_on(ranks.device.type)
        self.model = build_model(settings, spec, ranks.device)
        table = weight_table(self.model)
        self.table, self._frozen = [w for w in table if not w.frozen], [w for w in table if w.frozen]
        self.shapes, self.frozen_shapes = stored_shapes(self.table), stored_shapes(self._frozen)

        deepspeed.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls, not ours
        # Otherwise a CPU run starts by compiling a shared-memory extension for half a minute.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        deepspeed.init_distributed(torch.distributed.get_backend())
        config, groups = deepspeed_config(settings, batching, ranks.device), None
        if ranks.tensor > 1:
            from wamkit.pipeline.training import tensor_parallel  # megatron-core takes seconds to import

            groups = tensor_parallel.start_groups(ranks.tensor, timedelta(minutes=settings.parallel.timeout_minutes))
            tensor_parallel.split_model(self.model, self.table, ranks.tensor)
        with redirect_stdout(StringIO()):  # ZeRO 3 prints its buffer sizes
            self._allocate(config, groups)
            if groups:
                tensor_parallel.mark_split(self.model, self.table)
            if self.compiled:
                compile_blocks(self.model)
            train, trained = settings.train, [self.model.get_parameter(weight.name) for weight in self.table]
            self.adam = torch.optim.AdamW(
                trained, train.lr, (train.beta1, train.beta2), 1e-8, train.weight_decay, fused=True
            )
            # DeepSpeed would load the whole compiler here, for an optimizer that we do not use: 3 s at every start.
            with patch.dict(os.environ, {} if self.compiled else {"TORCHDYNAMO_DISABLE": "1"}):
                self._engine, *_ = deepspeed.initialize(None, self.model, self.adam, config=config, mpu=groups)
        if self.stage == 2 and ranks.tensor == 1 and not settings.parallel.offload:
            # It launches several kernels for each gradient while the GPU waits, to learn what the norm then shows.
            # `check_grad_overflow: false` would also turn off that test of the norm. Under tensor parallelism the norm
            # reads only one rank's copy of the weights that are not split.
            self._engine.optimizer.check_overflow = lambda **_: None
        self._norm: float | None = None
        self.adam.register_step_pre_hook(self._before_update)

    def _allocate(self, config: dict[str, Any], groups: Any) -> None:
        """One layer at a time, so that under ZeRO 3 no rank ever holds the whole model."""
        layers = [module for module in self.model.modules() if isinstance(module, Block | CrossAttentionKV)]
        for layer in [*layers, self.model]:
            for module in layer.modules():
                for name, parameter in module.named_parameters(recurse=False):
                    if parameter.is_meta:
                        zeros = torch.zeros(parameter.shape, dtype=parameter.dtype, device=self.ranks.device)
                        setattr(module, name, nn.Parameter(zeros, parameter.requires_grad))
            if self.stage == 3:
                data_group = groups and groups.get_data_parallel_group()
                deepspeed.zero.Init(layer, data_parallel_group=data_group, config_dict_or_path=config, mpu=groups)
        if self.stage == 3:
            # A layer's weights are gathered together, outside its compiled graph.
            zero.set_z3_leaf_modules(self.model, [Block, CrossAttentionKV])

    def _before_update(self, *_: Any) -> None:
        # DeepSpeed has just waited for the norm. Reading it any later would wait for the update and the all-gather
        # too, during which the host can log this step and queue the next.
        if self._norm is None:
            self._norm = float((self._engine.optimizer if self.stage else self._engine)._global_grad_norm)
        if not math.isfinite(self._norm):
            self.adam.zero_grad()  # ZeRO skips such a step by itself; the plain engine does not

    def forward(self, batch: Batch, noise: Noise) -> dict[str, Tensor]:
        return self.loss(self._engine, batch, noise)

    def backward(self, loss: Tensor, last: bool) -> None:
        """After a step's `last` micro-batch, call `update`."""
        self._engine.set_gradient_accumulation_boundary(last)
        # A loss that is not finite spoils the gradient on purpose, so that every rank skips the step.
        self._engine.backward(loss * torch.where(loss.isfinite(), 1.0, math.nan))
        if not last:
            self._engine.step()  # only counts the micro-batch

    def update(self, lr: float) -> float:
        """Returns the gradient norm, or inf if the weights were left as they are."""
        for group in self.adam.param_groups:
            group["lr"] = lr
        self._norm = None
        self._engine.step()
        return self._norm if self._norm is not None and math.isfinite(self._norm) else math.inf

    def load_frozen(self, tensors: Iterator[Tensor]) -> None:
        """Each whole, in the order of `frozen_shapes`. These have no master and no moments."""
        for weight in self._frozen:
            parameter = self.model.get_parameter(weight.name)
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.data.copy_(torch.cat([next(tensors) for _ in weight.parts]))
            self.ranks.heartbeat()

    def load(self, tensors: dict[str, Iterator[Tensor]], updates: int) -> None:
        """`tensors` gives `weights`, and on a resume Adam's moments, each whole and in the order of `shapes`."""
        self._set_all("weights", tensors["weights"])
        # A step that changes nothing makes Adam's state and copies the masters to the working weights, at any stage.
        batch, noise = synthetic_batch(self.spec, self.batching.micro_batch, draws=self.draws)
        losses = self.forward(to_device(batch, self.ranks.device), to_device(noise, self.ranks.device))
        self.backward(0 * losses["total"].mean(), last=True)
        if self.update(lr=0) != 0:
            raise RuntimeError("the step that loads the weights was not taken")
        for kind in sorted(tensors.keys() - {"weights"}):
            self._set_all(kind, tensors[kind])
        for state in self.adam.state.values():
            state["step"].fill_(updates)

    def _set_all(self, kind: str, tensors: Iterator[Tensor]) -> None:
        key = None if kind == "weights" else kind
        for weight in self.table:
            value = weight.from_parts([next(tensors) for _ in weight.parts], self.ranks.tensor_rank, self.ranks.tensor)
            parameter = self.model.get_parameter(weight.name)
            if self.stage == 0:
                (self.adam.state[parameter][key] if key else parameter.data).copy_(value)
            elif self.stage < 3:
                zero.safe_set_full_optimizer_state(parameter, value, key)
            else:
                # The setter for whole tensors fails on a size that the ranks do not divide.
                padded = F.pad(value.flatten(), (0, -value.numel() % self.ranks.data))
                zero.safe_set_local_optimizer_state(parameter, padded.chunk(self.ranks.data)[self.ranks.data_rank], key)
            self.ranks.heartbeat()

    def gather(self, kind: str) -> Iterator[tuple[str, Tensor]]:
        """A copy of each whole float32 tensor of that kind, under its stored name. All ranks must call it."""
        for weight in self.table:
            yield from zip(weight.parts, weight.to_parts(self._pieces(weight, kind)), strict=True)
            self.ranks.heartbeat()

    def _pieces(self, weight: Weight, kind: str) -> list[Tensor]:
        parameter, key = self.model.get_parameter(weight.name), None if kind == "weights" else kind
        if self.stage == 0:
            piece = self.adam.state[parameter][key] if key else parameter.data
        else:
            piece = zero.safe_get_full_optimizer_state(parameter, key)
        if self.ranks.tensor == 1 or weight.axis is None:
            return [piece]
        from wamkit.pipeline.training.tensor_parallel import gather_pieces

        return gather_pieces(piece)

    def close(self) -> None:
        self._engine.destroy()
