"""A policy keeps a fast path only if it agrees with the plain chunk and is no slower."""

import pytest
import torch
from made_models import make_spec, policy_of

from wamkit.pipeline.inference.fast_paths import SECOND_STREAM, Trial, choose_fast_paths
from wamkit.pipeline.inference.graphs import ChunkGraphs
from wamkit.pipeline.model.streams import NO_SIDE_STREAM, SideStream

# What each path adds to the actions, and to the time.
PATHS = {"good": (0.01, -5), "slow": (0, 1), "wrong": (0.2, -9), "nan": (torch.nan, -9), "also good": (0.01, -1)}
PATHS["racy"] = (0, -9)


def try_paths(paths):
    if "too large" in paths:
        raise RuntimeError("out of resource: shared memory")
    movement = torch.ones(32, 7)
    movement[5, 6] += sum(PATHS[path][0] for path in paths)  # Only the gripper, and only once.
    return Trial(movement, "racy" not in paths, 20 + sum(PATHS[path][1] for path in paths))


WARNINGS = {"wrong": "an action by 21.0%", "nan": "by nan%", "too large": "shared memory", "racy": "different actions"}


@pytest.mark.parametrize("path", WARNINGS)
@pytest.mark.parametrize("has_won", [False, True])
def test_a_bad_path_is_left_out_even_if_it_won_before_and_is_tried_again_next_time(path, has_won, caplog):
    wins = {path: True} if has_won else {}
    assert choose_fast_paths(["good", path, "also good"], try_paths, 0.05, wins) == ["good", "also good"]
    assert WARNINGS[path] in caplog.text
    assert wins.get(path, True)


def test_a_slow_path_is_left_out_without_a_warning(caplog):
    wins = {}
    assert choose_fast_paths(["good", "slow"], try_paths, 0.05, wins) == ["good"]
    assert wins == {"good": True, "slow": False}
    assert not caplog.text


def test_errors_do_not_add_up_past_the_tolerance():
    assert choose_fast_paths(["good", "also good"], try_paths, 0.015, {}) == ["good"]


class Recorder:
    side_stream = NO_SIDE_STREAM

    def __init__(self, *times):
        self.times = list(times)

    def capture(self, work):
        return work

    def milliseconds(self, replay):
        return self.times.pop(0)


@pytest.fixture(autouse=True)
def own_compile_cache(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


def test_a_path_that_reads_what_the_last_chunk_left_is_found_out(caplog):
    class Stale(Recorder):
        side_stream = SideStream()

        def capture(self, work):
            results = [work()]

            def replay():
                results.append(work())
                return results[-2 if self.side_stream in work.args[2:] else -1]

            return replay

    policy = policy_of(make_spec())
    graphs = policy.executor.graphs = ChunkGraphs(policy.executor.sampler, Stale(5, 4), [SECOND_STREAM], torch.inf)
    policy.warm_up(1)
    assert graphs.sizes[1].fast_paths == []
    assert "different actions" in caplog.text


def test_each_batch_size_has_its_own_choice_which_later_starts_keep():
    # The larger batch is tried first: plain, and then with the path. The second start's times say the opposite.
    for recorder in (Recorder(5, 6, 5, 4), Recorder(4, 5)):
        policy = policy_of(make_spec())
        graphs = policy.executor.graphs = ChunkGraphs(policy.executor.sampler, recorder, [SECOND_STREAM])
        policy.warm_up(2)
        assert {size: graph.fast_paths for size, graph in graphs.sizes.items()} == {2: [], 1: [SECOND_STREAM]}
