"""Distilling at full size, and acting with the result."""

import pytest
from cases import figures_of

DELAY = "model.max_delay=10"


@pytest.mark.slow
def test_distilling_takes_the_planned_memory_and_fits_40_gb(tmp_path, record_property):
    (tmp_path / "settings.yaml").write_text("extends: [libero, distill]")
    # Two micro-batches take the memory that the preset's eight do.
    figures = figures_of("distill", "training.py", 1, tmp_path / "settings.yaml", DELAY, "train.global_batch=16")
    record_property("distill", figures)
    assert figures["graphs"] > 0 and figures["graph_breaks"] == [] and figures["compiled_later"] == 0
    for peak in ("peak_gb", "highest_peak_gb"):
        assert figures[peak] == pytest.approx(figures["planned_gb"], rel=0.1)
    assert figures["reserved_gb"] < 40


def test_a_distilled_chunk_is_one_graph_of_at_most_1300_launches(record_property):
    figures = figures_of("chunk-distilled", "serving.py", 1, "model.action_steps=1", DELAY)
    record_property("chunk-distilled", figures)
    assert figures["graph_breaks"] == []
    assert figures["compiled_later"] == figures["captured_later"] == figures["stray_launches"] == 0
    assert figures["replays_a_call"] == figures["waits_a_call"] == 1
    assert 0 < figures["launches"] <= 1300
