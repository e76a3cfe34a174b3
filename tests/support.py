"""What many test files share."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from forks import run_forked

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
SHARED = ROOT.parent / "shared"  # other people's data, which a clone may lack
WAM = [sys.executable, "-m", "wamkit.launchers"]


def unavailable(reason):
    """Skips the test, except under .ci/run, where everything must run."""
    (pytest.fail if os.environ.get("WAM_NO_SKIPS") else pytest.skip)(reason)


def outside_data(name):
    """A dataset of other people's, which is kept beside the checkout rather than in it."""
    if not SHARED.exists():
        pytest.skip(f"there is no ../shared beside this checkout, to hold {name}")
    path = SHARED / "data" / name
    if not path.exists():
        unavailable(f"{name} is not in ../shared/data")
    return path


def pip_install(project, site):
    """Builds and installs a project into the folder `site`, with no network and none of its dependencies."""
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", f"--target={site}"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, project], check=True)


def install_example(name, recorder, folder):
    """Installs a copy of an example and runs its `recorder` into `folder`/demos. Returns an environment with it."""
    pip_install(shutil.copytree(ROOT / "examples" / name, folder / name), folder / "site")
    paths = filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, "-m", recorder, folder / "demos"], env=environment, check=True)
    return environment


def install_reach(folder):
    return install_example("reach", "wamkit_reach.demos", folder)


def wam(*words, status=0, cwd=None, env=None):
    """Runs the command in a process of its own. With `env`, which may change how torch loads, that is a new Python."""
    if env is None:
        (done,) = run_forked([WAM[-1], *words], cwd=cwd, timeout=600)
    else:
        done = subprocess.run([*WAM, *map(str, words)], capture_output=True, text=True, timeout=600, cwd=cwd, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done
