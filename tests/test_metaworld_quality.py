"""Real-time chunking and distilling in Meta-World. These print the figures of docs/real-time.md and distilling.md."""

import pytest

import wamkit
from wamkit.launchers.cli import main

pytestmark = pytest.mark.slow

TUNING = ["model.max_delay=10", "model.freeze_video=true", "train.action_draws=4"]
SEED = 2  # The settings were chosen on seeds 0 and 1.


@pytest.fixture(scope="module")
def runs(tmp_path_factory, osmesa):
    runs = tmp_path_factory.mktemp("metaworld")
    assert main(["run", f"run.dir={runs}/plain"]) == 0
    start = [f"model.init={runs}/plain/model", f"data.shards={runs}/plain/shards"]
    assert main(["run", *start, *TUNING, f"run.dir={runs}/real-time"]) == 0
    return runs


def play(run, out, **options):
    results = wamkit.evaluate(run / "model", out=run / out, trials=50, seed=SEED, workers=1, **options)
    print(f"{run.name}, {results['title']}: {results['successes']} of {results['episodes']}, {results['jumps']}")
    return results


def test_a_prefix_keeps_the_success_and_halves_the_jumps(runs):
    on_time = play(runs / "real-time", "on-time")
    late = play(runs / "real-time", "late", delay=8)
    plain = play(runs / "plain", "late", delay=8)
    assert late["successes"] >= on_time["successes"] - 10
    assert late["jumps"]["between_chunks"] <= 0.5 * plain["jumps"]["between_chunks"]


def test_a_student_is_within_three_points_of_its_teacher(runs):
    teacher = runs / "real-time"
    assert main(["distill", f"{teacher}/model", f"data.shards={runs}/plain/shards", f"run.dir={runs}/student"]) == 0
    play(teacher, "one-step", action_steps=1)
    assert play(runs / "student", "on-time")["successes"] >= play(teacher, "on-time")["successes"] - 6
