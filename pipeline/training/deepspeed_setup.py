"""Configures and starts DeepSpeed. Import this after `join_ranks`, which chooses DeepSpeed's device."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import groups

from wamkit.configs.settings import Settings
from wamkit.pipeline.training.schedule import Batching, zero_stage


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
