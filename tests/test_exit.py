"""A command that skips its last garbage collection still ends quietly."""

import subprocess
import sys

PROGRAM = """
import atexit, sys, triton
from wamkit.configs.system.processes import exit_quickly
atexit.register(lambda: print("last", file=sys.stderr))
exit_quickly()
sys.exit("first")
"""


def test_triton_reports_no_leaks_at_exit_and_no_other_message_is_lost():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "first\nlast\n")
