"""How a process that works on a CPU holds its memory and its threads."""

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


THREADS = """
import os, sys, time, torch
from concurrent.futures import ThreadPoolExecutor
from wamkit.pipeline.device import end_cpu_team
from wamkit.pipeline.training.saver import _write

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(2)
large, pool = torch.ones(2**22), ThreadPoolExecutor(1)
pool.submit(int).result()
before = threads()
pool.submit(_write, sys.argv[1], {"large": large}).result()
assert threads() == before
pool.submit(large.sum).result()
assert threads() > before
pool.submit(end_cpu_team).result()
while threads() > before:
    time.sleep(0.01)
assert pool.submit(large.sum).result() == 2**22
"""


def test_a_background_thread_leaves_no_team_of_cpu_threads(tmp_path):
    subprocess.run([sys.executable, "-c", THREADS, tmp_path / "weights.safetensors"], check=True, timeout=120)
