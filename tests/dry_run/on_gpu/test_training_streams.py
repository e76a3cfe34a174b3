"""DeepSpeed's streams for gathering and reducing, with collectives that run on a stream of their own as NCCL's do."""

import sys
from pathlib import Path

import null_nccl
import pytest
import torch
import torch.distributed as dist
from races import Races

from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec
from wamkit.pipeline.runtime.plan import assumed_inputs
from wamkit.pipeline.training.step import take_step

sys.path.append(str(Path(__file__).parents[1]))
from training import batches_of, start_engine, without_values

# Each step has two micro-batches, and each layer is a flat parameter.
WORDS = ["model.layers=2", "train.global_batch=4", "train.micro_batch=1", "train.precision=bf16", "parallel.bucket=1"]


class Collective(dist.Work):
    """Reads one tensor and writes another on `stream`, and keeps both until it has been waited for."""

    def __init__(self, stream, written, read):
        super().__init__()
        self.tensors = written, read
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            written.detach().copy_(read.detach().sum())
            self.ended = stream.record_event()

    def wait(self, *_):
        torch.cuda.current_stream().wait_event(self.ended)
        self.tensors = None
        return True


@pytest.fixture(scope="module")
def watcher():
    return Races()


@pytest.fixture
def steps(watcher, monkeypatch):
    """Takes two steps under ZeRO 2. Returns the races, and the moments of the last step's layers and collectives."""
    stream, works, moments = torch.cuda.Stream(), [], {"layer": [], "gather": [], "reduce": []}

    def collective(name):
        def start(_group, written, read, _options=None):
            works.append(Collective(stream, written, read))  # PyTorch does not keep the Python object.
            with torch.cuda.stream(stream):
                moments[name].append(watcher.now())
            return works[-1]

        return start

    def run():
        settings = load_settings("tiny", [*WORDS, "parallel.zero=2"])
        engine = start_engine(settings, ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings)), 2)
        monkeypatch.setattr(null_nccl.NullGroup, "_allgather_base", collective("gather"))
        monkeypatch.setattr(null_nccl.NullGroup, "_reduce_scatter_base", collective("reduce"))
        for block in engine.model.video.blocks:
            block.register_forward_hook(lambda *_: moments["layer"].append(watcher.now()))
        torch.cuda.synchronize()
        watcher.found.clear()
        with watcher:
            for _ in range(2):
                for these in moments.values():
                    these.clear()
                take_step(engine, batches_of(engine), 1e-4)
        engine.close()
        return watcher.found, moments

    with without_values():
        yield run
    dist.destroy_process_group()


def test_weights_are_gathered_beside_the_layer_before_them_with_no_race(steps):
    races, moments = steps()
    assert races == []
    # These are the two experts' weights outside the layers, and their two layers each, for two micro-batches.
    assert len(moments["gather"]) == len(moments["reduce"]) == 2 * 6
    first_layer, second_gather = moments["layer"][0], moments["gather"][3]
    assert not first_layer.follows(second_gather) and not second_gather.follows(first_layer)
    assert moments["layer"][1].follows(second_gather)


def test_a_gather_that_did_not_wait_for_the_update_would_show_as_a_race(steps, monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda _: None)
    assert steps()[0]


def test_a_gradient_that_is_freed_while_it_is_reduced_would_show_as_a_race(steps, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    assert steps()[0]
