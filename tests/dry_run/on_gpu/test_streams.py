"""A chunk's second stream, with CUDA's own streams, events and allocator."""

import pytest
import torch
from made_models import KINDS, make_spec, observe, policy_of
from races import Races
from wan_folders import TEXT_DIM, make_wan_encoders

from wamkit.data_prep.encoders import identify_encoders
from wamkit.pipeline import Observation
from wamkit.pipeline.model.streams import CudaSideStream


@pytest.fixture(scope="module")
def watcher():
    return Races()  # PyTorch keeps its callbacks for good.


@pytest.fixture
def races(watcher):
    watcher.found.clear()
    return watcher


def run_chunk(policy, races):
    """Twice, so that the second run meets memory which the first has freed."""
    inputs = policy.executor.collate([policy.prepare(Observation(**observe(policy.spec)))])
    inputs = inputs.map(torch.Tensor.cuda)
    sampler = policy.executor.sampler
    context, side_stream = sampler.empty_context(1), CudaSideStream()
    torch.cuda.synchronize()
    with torch.no_grad(), races:
        for _ in range(2):
            sampler(inputs, context, side_stream=side_stream).actions.clone()


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_action_step_runs_a_layer_behind_the_video_with_no_race(kind, races):
    policy, ends = policy_of(make_spec(layers=3, **KINDS[kind]), "cuda", compile=False), []
    for block in [*policy.model.video.blocks, *policy.model.action.blocks]:
        block.register_forward_hook(lambda *_: ends.append(races.now()))
    run_chunk(policy, races)
    assert races.found == []
    assert [sum(action.follows(video) for video in ends[:3]) for action in ends[3:6]] == [1, 2, 3]


def test_the_state_is_read_beside_the_vae_with_no_race(tmp_path, races, monkeypatch):
    folder = str(make_wan_encoders(tmp_path))
    spec = make_spec(inputs={"encoders": identify_encoders(folder)[0], "text_dim": TEXT_DIM}, paradigm="explicit")
    policy, ends = policy_of(spec, "cuda", encoders=folder, compile=False), []
    encode = policy.video.encode

    def note(result):
        ends.append(races.now())
        return result

    monkeypatch.setattr(policy.video, "encode", lambda frames: note(encode(frames)))
    policy.model.proprio_encoder.register_forward_hook(lambda _, __, row: note(row))
    run_chunk(policy, races)
    assert races.found == []
    assert not ends[1].follows(ends[0])


@pytest.mark.parametrize("wait", ["wait_event", "wait_stream"])
def test_a_missing_wait_would_show_as_a_race(wait, races, monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, wait, lambda *_: None)
    run_chunk(policy_of(make_spec(), "cuda", compile=False), races)
    assert races.found


def test_memory_that_is_freed_while_another_stream_reads_it_would_show_as_a_race(races):
    side = torch.cuda.Stream()
    with races:
        early = torch.ones(1 << 20, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            early.neg()
        assert races.found == []
        del early
        torch.ones(1 << 20, device="cuda")
    assert races.found
