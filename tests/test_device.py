"""How a process that works on a CPU holds its threads."""

import os
import subprocess
import sys

from servers import daemon
from support import wam

THREADS = """
import os, sys, time, torch
from concurrent.futures import ThreadPoolExecutor
from wamkit.pipeline.runtime.device import stop_openmp_threads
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
pool.submit(stop_openmp_threads).result()
while threads() > before:
    time.sleep(0.01)
assert pool.submit(large.sum).result() == 2**22
"""


def test_a_background_thread_leaves_no_team_of_cpu_threads(tmp_path):
    subprocess.run([sys.executable, "-c", THREADS, tmp_path / "weights.safetensors"], check=True, timeout=120)


def test_beside_a_busy_process_training_threads_spin_less(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment["OMP_DISPLAY_ENV"] = "verbose"
    with daemon(["sh", "-c", "while :; do :; done"], tmp_path / "log"):
        done = wam("train", "run.dir=x", "data.shards=none", status=1, cwd=tmp_path, env=environment)
    assert "GOMP_SPINCOUNT = '1000'" in done.stderr
