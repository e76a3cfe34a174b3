"""Python imports this at its start, so every process of a command gets the Python parts of the stand-in."""

import os

import null_cuda
import null_cudnn
import null_nccl

null_cuda.install()
null_cudnn.install()
null_nccl.install()

if os.environ.get("STAND_IN_NO_TUNING"):
    from torch._inductor import config

    # Most kernels that the compiler builds are candidates for its tuning, which has only made-up times to go by here.
    config.triton.autotune_pointwise = False
    config.test_configs.force_filter_reduction_configs = True
