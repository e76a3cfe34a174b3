"""The small tests in `on_gpu`, which share one process on the stand-in, and kernels for other GPUs."""

import pytest
from cases import HERE, on_stand_in


def test_streams_and_attention_kernels():
    output = on_stand_in("small", "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", HERE / "on_gpu")
    assert " passed" in output and " skipped" not in output


@pytest.mark.parametrize("sm", [pytest.param(80, marks=pytest.mark.slow), 89])
def test_the_fused_kernels_compile_for_older_gpus_and_fit_their_shared_memory(sm):
    output = on_stand_in(f"fused-sm{sm}", HERE.parent / "fused_targets.py", sm)
    assert "_linear" in output and "_attend" in output
