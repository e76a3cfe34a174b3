"""Training at full size, through DeepSpeed and the compiler, as the first of several ranks."""

import pytest
from cases import figures_of

# Name: ranks, GPU, preset and settings.
CASES = {
    "step": (8, "H100", "libero"),
    "zero-3": (8, "H100", "libero", "parallel.zero=3"),
    "libero-24gb": (1, "L4", "libero-24gb"),
    "step-thorough": (8, "H100", "libero", "--thorough"),
    "zero-1": (8, "H100", "libero", "parallel.zero=1"),
    "tensor-2": (8, "H100", "libero", "parallel.tensor=2"),
    "fp8": (8, "H100", "libero", "train.precision=fp8"),
    "robotwin": (8, "H100", "robotwin"),
}
LIMITS = {"step": {"launches": 5500, "sent_gb": 32}, "tensor-2": {"launches": 11800}}
IN_CI = ("step", "tensor-2")


@pytest.mark.parametrize("name", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def test_steps_compile_whole_and_once_and_take_the_planned_memory(name, record_property):
    ranks, gpu, *settings = CASES[name]
    figures = figures_of(name, "training.py", ranks, *settings, gpu=gpu)
    record_property(name, figures)
    assert figures["graphs"] == 5
    assert figures["graph_breaks"] == []
    assert figures["compiled_later"] == 0
    assert (figures["fp8_products"] > 0) == (name == "fp8")
    for peak in ("peak_gb", "highest_peak_gb"):
        assert figures[peak] == pytest.approx(figures["planned_gb"], rel=0.1)
    assert figures["sent_gb"] == pytest.approx(figures["planned_sent_gb"], rel=0.05)
    for count, limit in LIMITS.get(name, {}).items():
        assert figures[count] <= limit


@pytest.mark.slow
def test_tensor_parallel_peers_compile_their_sums_in_one_order():
    first, second = (figures_of(f"ordering-{rank}", "ordering.py", rank) for rank in (0, 1))
    assert first == second
    # A sum of gradients that moved into a forward graph would be summing zeros.
    assert sorted(len(sums) for sums in first["graphs"] if sums) == [1, 1, 2, 2] + [6] * 6
    assert first["unordered"] == []  # Each sum depends on the one before it, so no schedule could swap them.


@pytest.mark.slow
def test_a_step_on_mixed_robots_costs_what_a_step_on_one_does(record_property):
    one, mixed = (figures_of(f"robots-{count}", "robots.py", count) for count in (1, 100))
    record_property("robots", {"one": one, "mixed": mixed})
    assert (mixed["graphs"], mixed["graph_breaks"], mixed["compiled_later"]) == (one["graphs"], [], 0)
    assert mixed["waits"] == one["waits"]
    assert mixed["launches"] == pytest.approx(one["launches"], rel=0.03)
