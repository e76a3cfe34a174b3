"""Runs Python programs in forks of a process that has imported torch, which takes longer than most tests' own work.

A fork has the caller's environment, and imports wamkit itself. Programs that run side by side come from different
servers, so that they differ in their hash seeds as new interpreters do.
"""

import gc
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from tempfile import TemporaryDirectory


def run_forked(*commands, cwd=None, timeout=None):
    """Runs the commands side by side, and returns a CompletedProcess for each. If one fails, the others are killed.

    A command is a script or the name of a module, and then its arguments.
    """
    commands = [list(map(str, words)) for words in commands]
    servers = [_server(number)[0] for number in range(len(commands))]
    with TemporaryDirectory() as folder:
        outputs = [[Path(folder, f"{number}.{kind}") for kind in ("out", "err")] for number in range(len(commands))]
        for server, words, files in zip(servers, commands, outputs, strict=True):
            server.send((words, dict(os.environ), str(Path(cwd or ".").resolve()), files))
        statuses = _wait_for_all({server: server.recv() for server in servers}, timeout)
        return [
            subprocess.CompletedProcess(words, statuses[server], *(file.read_text() for file in files))
            for server, words, files in zip(servers, commands, outputs, strict=True)
        ]


def _wait_for_all(running, timeout):
    """`running` maps each server to the id of its fork. Returns each server's exit status."""
    statuses = {}
    try:
        while running and not any(statuses.values()):
            ended = wait(list(running), timeout)
            assert ended, f"it has not ended in {timeout} s"
            del running[ended[0]]
            statuses[ended[0]] = ended[0].recv()
    finally:
        for server, pid in running.items():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            statuses[server] = server.recv()
    return statuses


@cache
def _server(_number):
    """Returns the connection to a server, which ends when this process does, and its process."""
    ours, theirs = Pipe()
    environment = os.environ | {"PYTHONPATH": ""}  # A fork takes its path from the test that asks for it.
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        return ours, subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment)


def _serve(connection):
    """Returns only in a fork, with what that is to run."""
    gc.disable()
    import torch

    if not torch.cuda.device_count():  # The compiler may start CUDA, which does not survive a fork.
        import torch._dynamo
    gc.freeze()
    gc.enable()
    with connection, suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv()
            if not (pid := os.fork()):
                return request
            connection.send(pid)
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(words, environment, cwd, outputs):
    import numpy as np
    import torch

    for descriptor, path in enumerate(outputs, 1):
        with path.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    is_script = words[0].endswith(".py")
    home = str(Path(words[0]).parent) if is_script else cwd
    sys.path[:0] = [home, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    # Forks that shared their seeds would agree even on draws that wamkit has forgotten to seed.
    torch.seed()
    np.random.seed()
    sys.argv = words
    if is_script:
        runpy.run_path(words[0], run_name="__main__")
    else:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run(*_serve(Connection(int(sys.argv[1]))))
