"""Each example runs as its user would run it, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, WAM, install_example, install_reach, pip_install, wam

from wamkit.checkpoints.metrics import read_metrics

EXAMPLES = ROOT / "examples"


def python(*words, **options):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_example_has_a_test_here():
    names = {path.name for path in EXAMPLES.iterdir() if not path.name.startswith(("_", "."))}
    assert names == {"README.md", "own_loop.py", "quickstart.py", "reach", "skill_from_video"}


@pytest.mark.slow
def test_the_quickstart_runs_from_an_installed_wheel(tmp_path):
    # A copy is built, since a build leaves files beside its sources.
    for name in ("checkpoints", "clients", "configs", "data_prep", "launchers", "pipeline"):
        shutil.copytree(ROOT / name, tmp_path / "clone" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "clone")
    pip_install(tmp_path / "clone", tmp_path / "site")
    assert (tmp_path / "site/wamkit/py.typed").exists()
    script = (EXAMPLES / "quickstart.py").read_text()
    assert len(script.splitlines()) <= 20

    origins = "import sys; print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('wamkit')), sep='\\n')"
    output = python("-c", script + origins, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    _, files = output.split("The policy gives 32 actions of 4 values.\n")
    assert all(file.startswith(str(tmp_path / "site")) for file in files.splitlines())


def test_a_loop_of_ones_own_learns_from_the_shards(small_shards):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", python(EXAMPLES / "own_loop.py", small_shards))]
    assert len(losses) == 3 and losses[-1] < losses[0]


def test_an_outside_package_adds_a_loss_a_format_and_a_benchmark(tmp_path):
    files = [path for path in (EXAMPLES / "reach").rglob("*") if path.suffix in (".py", ".toml", ".yaml")]
    assert sum(len(path.read_text().splitlines()) for path in files) < 150
    here = {"env": install_reach(tmp_path), "cwd": tmp_path}
    assert "on 2 × cpu" in wam("run", "demos", "--config=reach/reach.yaml", "launch.processes=2", **here).stderr
    run = tmp_path / "runs/reach-demos"
    for line in read_metrics(str(run)):
        total = 3 * line["loss_video"] + line["loss_action"] + 0.05 * line["loss_smooth"]
        assert line["loss_smooth"] > 0 and abs(line["loss"] - total) < 1e-5 * total
    wam("eval", run / "model", "--benchmark=reach", "--out=eval", "--trials=10", "--workers=1", **here)
    results = json.loads((tmp_path / "eval/results.json").read_text())
    assert results["benchmark"] == "reach" and results["successes"] >= 16

    # What gets passed around names no code, and opens without the package.
    shared = [path for folder in (run / "model", run / "shards", tmp_path / "eval") for path in folder.rglob("*")]
    assert not [path for path in shared if path.is_file() and b"wamkit_reach" in path.read_bytes()]
    wam("inspect", run / "shards", "--verify")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_video_teaches_the_tasks_that_have_no_actions(tmp_path, seed):
    environment = install_example("skill_from_video", "wamkit_places.recordings", tmp_path)
    study = tmp_path / "skill_from_video/study.yaml"
    study.write_text(f"{study.read_text()}seeds: [{seed}]\n")

    def success(out, *settings):
        words = ["study", study, "demos/demos", "demos/video", f"--out={out}", *settings]
        subprocess.run([*WAM, *words], env=environment, cwd=tmp_path, check=True)
        scores = json.loads((tmp_path / out / "scores.json").read_text())["paradigms"]["scores"]["simple"]
        return {column: score["success_rate"] for column, score in scores.items()}

    taught, control = success("taught"), success("control", "data.held_out=video")
    assert taught["video-only"] >= 0.9 and control["video-only"] < 0.2
    # The control has learned to act, so only the missing video can explain its failure.
    assert min(taught["with-actions"], control["with-actions"]) >= 0.9
