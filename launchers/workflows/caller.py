"""Leaves a script's own process as it was, after a workflow has run inside it."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Training sets these for gloo and DeepSpeed. A job that the script queued later would inherit them.
RANK_VARIABLES = ("GLOO_SOCKET_IFNAME", "DS_ACCELERATOR", "LOCAL_RANK")


@contextmanager
def restoring_process() -> Iterator[None]:
    """After the block, restores the environment and frees cached GPU memory, which a policy or new ranks may need."""
    before = {name: os.environ.get(name) for name in RANK_VARIABLES}
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        # A DataLoader's forked worker would hang if it were the one to free a finished run's process groups.
        gc.collect()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
