"""Compiled kernels outlive a node, and no other user can plant any."""

import os
import subprocess
import sys
import tempfile

import pytest
import torch

from wamkit.configs.errors import UserError
from wamkit.pipeline.runtime.compile_cache import compile_cache

CPU = torch.device("cpu")
JOB = """
import sys, torch
from torch._dynamo.utils import counters
from wamkit.pipeline.runtime.compile_cache import compile_cache
from wamkit.pipeline.model.block import recompute

device = torch.device(sys.argv[1])
x = torch.ones(8, 8, device=device, requires_grad=True)
with compile_cache(device, "test"):
    torch.compile(lambda x: recompute(torch.sin, x) @ x)(x).sum().backward()
print(counters["inductor"]["fxgraph_cache_miss"])
"""
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")  # so that it is restored
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    return tmp_path / "home" / "wamkit" / "compiled"


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=ON_GPU)])
def test_another_node_compiles_no_graph(tmp_path, home, device):
    def graphs_compiled_on(node):
        (tmp_path / node).mkdir()
        env = os.environ | {"TMPDIR": str(tmp_path / node)}
        return int(subprocess.check_output([sys.executable, "-c", JOB, device], env=env))

    assert graphs_compiled_on("first") == 2
    (file,) = home.iterdir()
    written = file.stat().st_mtime_ns
    assert graphs_compiled_on("second") == 0
    assert file.stat().st_mtime_ns == written


def test_both_folders_are_private(tmp_path, home):
    with compile_cache(CPU):
        work = tmp_path / f"wamkit-{os.getuid()}"
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(work / "compiled")
    assert home.stat().st_mode & 0o777 == work.stat().st_mode & 0o777 == 0o700


def test_a_folder_that_the_user_chose_is_kept(tmp_path, home, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "mine"))
    with compile_cache(CPU):
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "mine")


def test_a_working_folder_that_is_open_to_others_is_refused(tmp_path, home):
    (work := tmp_path / f"wamkit-{os.getuid()}").mkdir()
    work.chmod(0o777)
    with pytest.raises(UserError, match="open to other users; remove it"), compile_cache(CPU):
        pass


def test_a_cache_that_is_open_to_others_is_left_unused(home, caplog):
    home.mkdir(parents=True)
    home.chmod(0o777)
    with compile_cache(CPU):
        pass
    assert "open to other users" in caplog.text
    assert not list(home.iterdir())
