"""What an installed wamkit holds and does."""

import subprocess
import sys
import tomllib

import pytest
from support import ROOT, wam

from wamkit.launchers.cli import COMMANDS, main
from wamkit.launchers.slurm.code_copy import PACKAGES

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_every_package_is_listed():
    """One that is left out works in a checkout, and is missing from the wheel."""
    setuptools = PROJECT["tool"]["setuptools"]
    found = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in setuptools["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert found - {"wamkit.launchers.api"} == set(setuptools["packages"])


def test_a_jobs_copy_of_the_code_has_every_package():
    assert {"wamkit", *(f"wamkit.{name}" for name in PACKAGES)} == set(PROJECT["tool"]["setuptools"]["package-dir"])


def test_help_imports_nothing_heavy():
    imported = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "wamkit.launchers", "--help"], capture_output=True, text=True
    )
    assert "prepare" in imported.stdout
    assert not {"torch", "numpy", "pydantic", "fsspec"} & set(imported.stderr.split())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0
    assert f"wam {command}" in capsys.readouterr().out


def test_a_mistyped_command_is_corrected():
    assert "did you mean train?" in wam("trian", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_a_new_environment_runs_the_sample_outside_the_checkout(tmp_path, kind):
    def run(*command):
        return subprocess.run(
            list(map(str, command)), cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    target = f"git+{ROOT.as_uri()}"
    if kind == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (target,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    for package in ("torch", target):
        run("venv/bin/pip", "install", "--quiet", "-c", ROOT / "constraints.txt", package)
    run("venv/bin/wam", "prepare", "sample", "--out", "shards")
    run("venv/bin/wam", "train", "data.shards=shards", "run.dir=run", "train.steps=3", "validation.windows=8")
    run("venv/bin/wam", "export", "run", "--out", "model")
    assert '"step": 3' in run("venv/bin/wam", "inspect", "model", "--json")
    assert "32 actions of 4 values" in run("venv/bin/python", ROOT / "examples/quickstart.py")


@pytest.mark.parametrize("word", ["train.steps=5", "DATASET=demos", "data=demos"])
def test_make_refuses_what_it_would_drop(word):
    done = subprocess.run(["make", "-n", "train", word], cwd=ROOT, capture_output=True, text=True)
    assert f"make does not take {word.partition('=')[0]};" in done.stderr


def test_tensor_parallelism_names_triton_if_it_is_missing():
    program = "import sys; sys.modules['triton'] = None; import wamkit.pipeline.training.tensor_parallel"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "UserError: parallel.tensor needs Triton" in done.stderr
