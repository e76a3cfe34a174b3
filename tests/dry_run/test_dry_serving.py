"""Serving at full size, with the compiler and CUDA graphs, to clients on loopback."""

import pytest
from cases import figures_of

from wamkit.pipeline.inference.fast_paths import FUSED_ACTION, FUSED_VIDEO, SECOND_STREAM

FP8 = "train.precision=fp8"
# Name: the largest batch, and settings. Each batch size is compiled apart, so CI has few.
CASES = {"chunk": (2,), "chunk-fp8": (1, FP8), "serve": (8,), "serve-fp8": (8, FP8)}
CASES["chunk-delay"] = (1, "model.max_delay=10")
IN_CI = ("chunk",)


@pytest.mark.parametrize("name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def test_a_warm_server_only_replays_its_graphs(name, record_property):
    figures = figures_of(name, "serving.py", *CASES[name])
    record_property(name, figures)
    assert figures["graph_breaks"] == []
    assert figures["compiled_later"] == figures["captured_later"] == figures["stray_launches"] == 0
    assert figures["replays_a_call"] == figures["waits_a_call"] == 1
    assert 0 < figures["action_layer_launches"] <= 10
    assert 300 * figures["action_layer_launches"] < figures["launches"] <= 4000
    # The stand-in gives every path the same time and actions, so one is missing only if it could not be run.
    assert all(paths == [FUSED_ACTION, FUSED_VIDEO, SECOND_STREAM] for paths in figures["fast_paths"].values())
    assert (figures["fp8_products"] > 0) == (FP8 in CASES[name])
