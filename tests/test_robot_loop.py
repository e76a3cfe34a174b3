"""A control loop in real time, through the robot's client and a real `wam serve`."""

import json
import random
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
from made_models import make_model, make_spec, observe
from support import ROOT, WAM, pip_install, unavailable

from wamkit.pipeline.bench.relay import relay
from wamkit_client import ChunkClient, ClientError, RobotClient, ServerLost

FPS = 50


@contextmanager
def wam_serve(folder, **inputs):
    """Yields the process, its address, and the first two arguments of `start`."""
    spec = make_spec(inputs={"fps": FPS, **inputs}, max_delay=10)
    command = [*WAM, "serve", make_model(folder, spec), "--port=0", "--max-batch=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            seen = observe(spec)
            yield server, server.stdout.readline().split()[-1], (seen["images"], seen["state"])
        finally:
            server.kill()


@contextmanager
def jittery(url):
    """Yields an address at which each request takes 20 to 120 ms longer."""
    draws = random.Random(0)
    with relay(url, lambda _: time.sleep(draws.uniform(0.02, 0.12))) as address:
        yield address.replace("http", "ws")


def run_loop(client, seen, ticks):
    """Returns the actions, and the seconds that each `step` took."""
    actions, seconds, began = [], [], time.monotonic()
    for tick in range(ticks):
        time.sleep(max(0, began + tick / FPS - time.monotonic()))
        before = time.monotonic()
        actions.append(client.step(*seen))
        seconds.append(time.monotonic() - before)
    return np.array(actions), np.array(seconds)


def kill_in_the_loop(server, client, seen):
    """Returns the ticks until the loss was reported, and the actions that were left then."""
    server.kill()
    ticks = 0
    with pytest.raises(ServerLost, match="lost ws://"):
        while left := client.actions_left:
            client.step(*seen)
            ticks += 1
            time.sleep(1 / FPS)
    with pytest.raises(ServerLost):
        client.step(*seen)
    return ticks, left


def test_a_short_loop_is_fed_and_hears_of_refusals_and_of_a_killed_server(tmp_path):
    # Long chunks, and a long pause, let this pass on a machine that is busy with other tests.
    with wam_serve(tmp_path, horizon=128, frame_stride=16) as (server, url, seen), jittery(url) as address:
        with closing(ChunkClient(url)) as chunks:
            prefix = chunks.result(chunks.submit(*seen, "go"))[5:9]
            assert np.array_equal(chunks.result(chunks.submit(*seen, "go", prefix))[:4], prefix)
        with RobotClient(address, max_pause=30) as client:
            client.start(*seen, "go")
            with pytest.raises(ClientError, match="far outside the training data"):
                run_loop(client, (seen[0], 1000 * seen[1]), 128)
            client.start(*seen, "go")
            actions, _ = run_loop(client, seen, 150)
            assert len(np.unique(actions, axis=0)) == 150
            assert kill_in_the_loop(server, client, seen)[1] > 0


@pytest.mark.slow
def test_a_50_hz_loop_gets_an_action_in_each_of_3000_ticks(tmp_path):
    with wam_serve(tmp_path) as (server, url, seen), jittery(url) as address, RobotClient(address) as client:
        client.start(*seen, "go")
        actions, seconds = run_loop(client, seen, 3000)
        assert len(np.unique(actions, axis=0)) == 3000 and np.isfinite(actions).all()
        assert max(client.delays) >= 5, "the relay must have held requests back"
        ticks, left = kill_in_the_loop(server, client, seen)
    assert left > 0
    step_ms = dict(zip(["median", "p99", "max"], 1000 * np.percentile(seconds, [50, 99, 100]), strict=True))
    figures = {"step_ms": step_ms, "last_delays": list(client.delays), "unjoined_chunks": client.unjoined_chunks}
    print(json.dumps(figures | {"ticks_until_loss_was_reported": ticks, "actions_left": left}))


def copy_of_client(folder):
    """A build leaves files beside its sources, and the folder must need nothing around it."""
    return shutil.copytree(ROOT / "clients/wamkit_client", folder / "client", ignore=shutil.ignore_patterns("build"))


def test_the_client_installs_by_itself_and_imports_nothing_heavy(tmp_path):
    pip_install(copy_of_client(tmp_path), tmp_path / "site")
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"wamkit_client"}
    assert (tmp_path / "site/wamkit_client/py.typed").exists()
    program = "import sys, wamkit_client; print(wamkit_client.__file__, *sys.modules)"
    file, *modules = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "site", text=True).split()
    assert file.startswith(str(tmp_path)) and not {"torch", "wamkit"} & set(modules)


ROBOT = """
import sys, time
import numpy as np

class Robot:
    steps = 0
    def images(self): return {name: np.full((480, 640, 3), 99, np.uint8) for name in ("front", "wrist")}
    def state(self): return [0.5] * 8
    def is_done(self): return self.steps == 200
    def send(self, action): self.steps += action.shape == (7,)
    def stop(self): print(sys.version_info[:2], self.steps)

robot = Robot()
"""


@pytest.mark.slow
@pytest.mark.parametrize("oldest", [True, False])
def test_the_manuals_loop_runs_on_python_3_10(tmp_path, oldest):
    if not shutil.which("micromamba"):
        unavailable("micromamba is not on PATH")
    python = tmp_path / "env/bin/python"
    subprocess.run(
        ["micromamba", "create", "-yq", "-p", tmp_path / "env", "-c", "conda-forge", "python=3.10", "pip"], check=True
    )
    pins = ["msgpack==1.0.5", "numpy==1.21.3", "websockets==15.0"] if oldest else []
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", copy_of_client(tmp_path), *pins], check=True)
    loop = (ROOT / "docs/robot-client.md").read_text().split("```python\n")[1].split("```")[0]
    with wam_serve(tmp_path) as (_, url, _):
        program = ROBOT + loop.replace("ws://127.0.0.1:8000", url)
        assert subprocess.check_output([python, "-c", program], text=True, timeout=60) == "(3, 10) 200\n"
