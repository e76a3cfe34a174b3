"""The `libero` preset at full width and two layers, from Wan-format weights, on two CPU ranks. It needs 20 GB."""

import ctypes
import json
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import wan_folders
from support import DATA
from torch.utils._python_dispatch import TorchDispatchMode

from wamkit.checkpoints import store
from wamkit.checkpoints.formats.wan import WanWeights
from wamkit.configs.load import load_settings
from wamkit.launchers.cli import main
from wamkit.launchers.local.placement import this_task
from wamkit.launchers.local.processes import run_processes
from wamkit.pipeline.runtime.plan import estimate
from wamkit.pipeline.training.metrics import read_metrics

pytestmark = pytest.mark.slow
LAYOUTS = ["parallel.zero=1", "parallel.zero=2", "parallel.zero=3", "parallel.tensor=2"]
# Few tokens, so that a CPU can take the steps; the weights are as wide as ever.
TILES = '[{"camera": "observation.images.front", "height": 32, "width": 32}]'


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    from diffusers import WanTransformer3DModel

    folder = tmp_path_factory.mktemp("wan")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wan_folders, "TEXT_DIM", 4096)
        wan_folders.make_wan_encoders(folder)
    sizes = {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
    WanTransformer3DModel(num_layers=2, **sizes).bfloat16().save_pretrained(folder / "transformer")
    words = [f"prepare.encoders={folder}", f"prepare.tiles={TILES}", "prepare.text_len=8"]
    assert main(["prepare", "--config=libero", str(DATA / "colours_v30"), f"--out={folder}/shards", *words]) == 0
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_steps_in_the_memory_that_was_planned(wan, tmp_path, layout):
    words = [f"data.shards={wan}/shards", f"model.init={wan}", f"run.dir={tmp_path}", "model.layers=2", layout]
    words += ["train.steps=2", "train.global_batch=2", "parallel.bucket=5000000", "launch.device=cpu"]
    words += ["data.zero_pad_actions=[]", "data.workers=0", "validation.windows=1", "model.action_steps=1"]
    words += [f"prepare.encoders={wan}"]
    subprocess.run([sys.executable, __file__, *words], check=True)

    assert [line["skipped"] for line in read_metrics(str(tmp_path))] == [False, False]
    name = "mixtures.video.blocks.1.self_attn.k.weight"
    change = (store.find_checkpoint(str(tmp_path)).tensors()[name] - WanWeights(str(wan))[name]).abs()
    assert 0.5e-4 < change.median() < 2e-4  # Adam moves each weight by about the rate
    memory = estimate(load_settings("libero", words), 2)["memory_gb"]
    planned = memory["weights"] + memory["gradients"] + memory["optimizer"]
    measured = max(json.loads(path.read_text()) for path in tmp_path.glob("memory-*"))
    print(f"\n{layout}: planned {planned:.2f} GB, measured {measured:.2f} GB")
    for file in tmp_path.glob("checkpoints/*/*.safetensors"):
        file.unlink()  # 6 GB
    assert planned == pytest.approx(measured, rel=0.2)


class _QuickProducts(TorchDispatchMode):
    """Takes bf16 products through float32, as a GPU sums them. A CPU without bf16 would take minutes a step."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[0].dtype == torch.bfloat16:
            return operator(*(tensor.float() for tensor in args), **kwargs or {}).bfloat16()
        return operator(*args, **kwargs or {})


def _resident_gb():
    ctypes.CDLL(None).malloc_trim(0)
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e9


def _rank(rendezvous, words, index, count):
    """Trains, and notes how far the process has grown when the last backward pass has ended."""
    from wamkit.pipeline.training.loop import train
    from wamkit.pipeline.training.ranks import Placement, join_ranks

    settings = load_settings("libero", words)
    with join_ranks(Placement(index, count, index, rendezvous), settings) as ranks:
        from deepspeed import DeepSpeedEngine

        import wamkit.pipeline.training.tensor_parallel  # noqa: F401

        torch.optim.AdamW([torch.zeros(1)])  # imports much
        before, step = _resident_gb(), DeepSpeedEngine.step

        def measured_step(engine):
            Path(settings.run.dir, f"memory-{index}").write_text(json.dumps(_resident_gb() - before))
            step(engine)

        DeepSpeedEngine.step = measured_step
        with _QuickProducts():
            assert train(settings, ranks, threading.Event())


if __name__ == "__main__":
    import test_full_width  # by its name, since child processes do not import the script

    with this_task(load_settings("libero", sys.argv[1:]).launch) as task:
        run_processes(partial(test_full_width._rank, task.rendezvous, sys.argv[1:]), 2)
