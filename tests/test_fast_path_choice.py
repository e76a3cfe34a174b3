"""A policy keeps a fast path only if it agrees with the plain chunk and is no slower."""

import pytest
import torch
from made_models import make_spec, policy_of

from wamkit.pipeline.inference.fast_paths import SECOND_STREAM, Trial, choose_fast_paths
from wamkit.pipeline.inference.graphs import ChunkGraphs
from wamkit.pipeline.model.streams import NO_SIDE_STREAM

# What each path adds to the actions, and to the time.
PATHS = {"good": (0.01, -5), "slow": (0, 1), "wrong": (0.2, -9), "nan": (torch.nan, -9), "also good": (0.01, -1)}


def try_paths(paths):
    if "too large" in paths:
        raise RuntimeError("out of resource: shared memory")
    return Trial(torch.ones(4) + sum(PATHS[path][0] for path in paths), 20 + sum(PATHS[path][1] for path in paths))


@pytest.mark.parametrize(
    ("path", "warning"),
    [("slow", ""), ("wrong", "changed the actions by 21.0%"), ("nan", "by nan%"), ("too large", "shared memory")],
)
def test_a_bad_path_is_left_out_and_the_others_are_kept(path, warning, caplog):
    assert choose_fast_paths(["good", path, "also good"], try_paths, 0.05) == ["good", "also good"]
    assert warning in caplog.text if warning else not caplog.text


def test_errors_do_not_add_up_past_the_tolerance():
    assert choose_fast_paths(["good", "also good"], try_paths, 0.015) == ["good"]


class Recorder:
    side_stream = NO_SIDE_STREAM

    def __init__(self, *times):
        self.times = list(times)

    def capture(self, work):
        return work

    def milliseconds(self, replay):
        return self.times.pop(0)


def test_each_batch_size_has_its_own_choice_which_a_later_start_reuses(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    # The larger batch is tried first: plain, and then with the path. The second start has no times to give.
    for recorder in (Recorder(5, 6, 5, 4), Recorder()):
        policy = policy_of(make_spec())
        graphs = policy.executor.graphs = ChunkGraphs(policy.executor.sampler, recorder, [SECOND_STREAM])
        policy.warm_up(2)
        assert {size: graph.fast_paths for size, graph in graphs.sizes.items()} == {2: [], 1: [SECOND_STREAM]}
