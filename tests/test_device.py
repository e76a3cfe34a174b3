"""How a process that trains on a CPU holds its memory."""

import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys, torch
from wamkit.pipeline.device import keep_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(2**24)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

keep_freed_memory(torch.device(sys.argv[1]))
counts = [faults() for _ in range(20)]
print(counts[-1] / counts[0])
"""


@pytest.mark.parametrize(("device", "is_kept"), [("cpu", True), ("cuda", False)])
def test_freed_memory_is_reused_when_training_on_a_cpu(device, is_kept):
    share_faulted_again = float(subprocess.check_output([sys.executable, "-c", PROGRAM, device]))
    assert (share_faulted_again < 0.01) == is_kept
