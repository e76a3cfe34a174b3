"""Configures and starts DeepSpeed. Import this after `join_ranks`, which chooses DeepSpeed's device."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import groups
from torch import nn

from wamkit.configs.settings import Settings
from wamkit.pipeline.training.schedule import Batching, uses_flat_weights, zero_stage

# With these, stage 3 is the ZeRO 2 of `FlatEngine`.
FOR_FLAT_WEIGHTS = {
    "stage": 3,
    # Gathered weights are kept from the forward pass to the backward pass.
    "stage3_max_live_parameters": sys.maxsize,
    "stage3_max_reuse_distance": sys.maxsize,
    # A persistent parameter would be gathered right after the update, while nothing else runs.
    "stage3_param_persistence_threshold": 0,
    # Each flat parameter is a bucket already. To send two together, DeepSpeed would copy and interleave them.
    "stage3_allgather_sequential": True,
    "contiguous_gradients": False,
    "reduce_bucket_size": 1,
    "memory_efficient_linear": False,
}


def deepspeed_config(settings: Settings, batching: Batching, device: torch.device) -> dict[str, Any]:
    """Returns the configuration that `deepspeed.initialize` takes."""
    parallel = settings.parallel
    on_gpu = device.type == "cuda"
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
    if uses_flat_weights(settings):
        sharding |= FOR_FLAT_WEIGHTS
    if parallel.offload:
        sharding["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
    return {
        "train_micro_batch_size_per_gpu": batching.micro_batch,
        "gradient_accumulation_steps": batching.accumulation,
        "gradient_clipping": settings.train.clip,
        "bf16": {"enabled": settings.train.weights == "bf16", "immediate_grad_update": True},
        # DeepSpeed's default is the weights' type, in which a long sum loses its small terms.
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": parallel.communication,
        "zero_optimization": sharding,
        "zero_force_ds_cpu_optimizer": False,
        # Its timer would wait for the GPU at every micro-batch.
        "timers": {"throughput": {"enabled": False}},
    }


def partition(module: nn.Module, config: dict[str, Any], mpu: Any) -> None:
    """Shares the parameters of `module` among the data-parallel ranks, as stage 3 needs them. `mpu` may be None."""
    data_group = mpu.get_data_parallel_group() if mpu else None
    deepspeed.zero.Init(module, data_parallel_group=data_group, config_dict_or_path=config, mpu=mpu)


def choose_overflow_check(optimizer: Any, stage: int, tensor_size: int) -> None:
    """Has ZeRO's `optimizer` scan the gradients for values that are not finite only where their norm could miss one.

    That is under tensor parallelism, where the norm reads only one peer's copy of the weights that are not split.
    """
    if stage == 2 and tensor_size == 1:
        # `check_grad_overflow: false` would also turn off the test of the norm.
        optimizer.check_overflow = lambda **_: None
    elif stage == 3 and tensor_size > 1:
        # By itself, this stage scans only in float16.
        optimizer._overflow_check_and_loss_scale_update = lambda update_scale: optimizer.check_overflow()


def start_deepspeed() -> None:
    """Attaches DeepSpeed to the process group that `join_ranks` has made, and quietens it."""
    deepspeed.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # These calls are DeepSpeed's own.
    # Otherwise a CPU run starts by compiling a shared-memory extension for half a minute.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # DeepSpeed remembers the groups of an earlier job in this process, which no longer exist.
    groups.mpu = None
    groups._WORLD_GROUP = None
    deepspeed.init_distributed(torch.distributed.get_backend())


@contextmanager
def compiler_disabled() -> Iterator[None]:
    """Makes `torch.compile` do nothing inside the block."""
    previous = os.environ.get("TORCHDYNAMO_DISABLE")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    try:
        yield
    finally:
        if previous is None:
            del os.environ["TORCHDYNAMO_DISABLE"]
        else:
            os.environ["TORCHDYNAMO_DISABLE"] = previous
