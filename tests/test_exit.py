"""A command that skips its last garbage collection still ends quietly."""

import subprocess
import sys


def test_triton_reports_no_leaks_at_exit_even_after_a_server_froze_its_objects():
    program = "import gc, triton, wamkit.configs.system.processes as p; p.exit_quickly(); gc.freeze()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
