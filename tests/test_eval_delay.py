"""`wam eval --delay`: which actions are executed, what the policy is sent, and the jumps that are reported."""

import json

import numpy as np
import pytest
from made_models import make_model, make_spec
from made_studies import small_study
from scripted import Line, Walker, scripted_server

import wamkit
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EvalSettings
from wamkit.launchers.cli import main
from wamkit.launchers.workflows.evaluation import Evaluation
from wamkit.pipeline.evaluation.benchmark import Episode, Scene
from wamkit.pipeline.evaluation.chunks import Jumps
from wamkit.pipeline.evaluation.results import read_results
from wamkit.pipeline.evaluation.rollout import EpisodeRunner
from wamkit.pipeline.inference.presets import ServePreset


class Doubled(ServePreset):
    """Its clients work in units that are half as large."""

    name = "doubled"

    @classmethod
    def decode_reply(cls, reply, metadata):
        return reply["actions"] / 2


def numbered_chunks(seen):
    """Row r of chunk c is −(100 c + r). The walker goes backwards, and so plays all its 25 steps."""

    def act(request):
        seen.append(request)
        return -(100.0 * (len(seen) - 1) + np.arange(16))[:, None]

    return act


def play(monkeypatch, metadata, preset=None, **options):
    """Returns the outcome, the executed actions without their sign, and the requests."""
    executed, seen = [], []
    advance = Walker.advance
    monkeypatch.setattr(Walker, "advance", lambda *args: executed.append(-args[1][0]) or advance(*args))
    benchmark = Line(EvalSettings(**options))
    benchmark.preset_class = preset or benchmark.preset_class
    with scripted_server(numbered_chunks(seen), metadata) as url:
        outcome = EpisodeRunner(benchmark, url, None, {}).play(Episode(Scene("walk", "flat"), 0), lambda _: None)
    return outcome, executed, seen


@pytest.mark.parametrize("metadata", [{}, {"max_delay": 0}, {"max_delay": 3}])
def test_a_chunk_takes_over_after_the_delay_and_a_model_with_max_delay_is_sent_the_prefix(metadata, monkeypatch):
    outcome, executed, seen = play(monkeypatch, metadata, delay=3)
    assert executed == [*range(13), *range(103, 113), 203, 204]
    assert [-request["state"][0] for request in seen] == [0, sum(executed[:10]), sum(executed[:20])]
    assert outcome.jumps == Jumps(between_chunks=91, within_chunks=1, steps_between=2, steps_within=22)
    assert outcome.prefix == bool(metadata.get("max_delay"))
    assert ["inference_delay" in request for request in seen] == [False, outcome.prefix, outcome.prefix]
    if outcome.prefix:
        for step, request in zip((10, 20), seen[1:], strict=True):
            assert request["inference_delay"] == 3
            assert list(-request["prev_chunk_left_over"][:3, 0]) == executed[step : step + 3]


def test_without_a_delay_no_prefix_is_sent(monkeypatch):
    outcome, executed, seen = play(monkeypatch, {"max_delay": 3})
    assert executed == [*range(10), *range(100, 110), *range(200, 205)]
    assert outcome.prefix is None and not any("prev_chunk_left_over" in request for request in seen)


def test_the_prefix_is_in_the_units_of_the_reply(monkeypatch):
    _, executed, seen = play(monkeypatch, {"max_delay": 8}, Doubled, delay=2)
    assert (executed[10], seen[1]["prev_chunk_left_over"][0, 0]) == (5, -10)


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        ({"max_delay": 2}, {"delay": 3}, "use --delay 2 or less"),
        ({}, {"delay": 7}, "after the 7 that arrive too late; use --replan 9 or less"),
        ({}, {"delay": 9}, "use --delay 8 or less"),
    ],
)
def test_a_delay_that_the_policy_cannot_serve_is_refused(metadata, options, message, monkeypatch):
    with pytest.raises(UserError, match=message):
        play(monkeypatch, metadata, **options)


def test_a_short_chunk_shortens_replan_and_a_long_delay_needs_a_longer_one(tmp_path):
    with scripted_server(None, {"action_horizon": 12}) as url:
        assert Evaluation(url, "scripted:Line", str(tmp_path), {"delay": 4}, False).settings.replan == 8
        with pytest.raises(UserError, match="needs --replan 11 or more"):
            wamkit.evaluate(url, "scripted:Line", out=tmp_path, delay=11)


def test_a_model_continues_its_prefix_and_too_long_a_delay_is_refused_before_any_job(tmp_path, capsys):
    model = make_model(tmp_path, make_spec(["front"], action_dim=1, state_dim=1, max_delay=4))
    results = wamkit.evaluate(model, "scripted:Line", out=tmp_path / "eval", delay=4, workers=1)
    assert results["prefix"] and results["jumps"]["steps_between"]

    (tmp_path / "cluster.yaml").write_text(f"gpus: 1\njobs_dir: {tmp_path}/jobs\n")
    queue = ["eval", str(model), "--benchmark=scripted:Line", f"--out={tmp_path}/queued", "--dry-run"]
    assert main([*queue, f"--cluster={tmp_path}/cluster.yaml", "--delay=4"]) == 0
    assert capsys.readouterr().out.count("--delay=4") == 2  # in the one share, and in the job that gathers
    assert main([*queue, f"--cluster={tmp_path}/cluster.yaml", "--delay=5"]) == 1
    assert "use --delay 4 or less" in capsys.readouterr().err

    study = small_study(tmp_path, columns={"late": {"full": {"delay": 5}}})
    assert main(["study", study, f"--out={tmp_path}/study", "model.max_delay=4"]) == 1
    assert "use --delay 4 or less" in capsys.readouterr().err


def test_the_delay_is_reported_and_never_mixed_and_earlier_results_continue(tmp_path, capsys):
    with scripted_server(lambda _: np.arange(32.0)[:, None] / -4, {"model_id": "walker"}) as url:

        def run(out, *words):
            return main(["eval", url, "--benchmark=scripted:Line", f"--out={tmp_path / out}", "--workers=1", *words])

        assert run("late", "--delay=4") == 0
        printed = capsys.readouterr().out
        assert "line (delay 4)" in printed and "has no max_delay" in printed
        assert "jumps by 2.25 where chunks meet, and moves by 0.25 a step" in printed
        results = read_results(str(tmp_path / "late"))
        assert (results["delay"], results["prefix"], results["jumps"]["steps_between"]) == (4, False, 4)
        assert run("late") == 1
        assert "has episodes with delay 4, not 0" in capsys.readouterr().err

        (tmp_path / "old/episodes").mkdir(parents=True)
        episode = json.loads((tmp_path / "late/episodes/walk.flat.0.json").read_text())
        del episode["jumps"], episode["prefix"], episode["setup"]["delay"]
        (tmp_path / "old/episodes/walk.flat.0.json").write_text(json.dumps(episode | {"steps": 7}))
        assert run("old", "--delay=4") == 1
        assert "has episodes with delay 0, not 4" in capsys.readouterr().err
        assert run("old") == 0
        results = read_results(str(tmp_path / "old"))
        assert ([outcome["steps"] for outcome in results["outcomes"]], results["jumps"]) == ([7, 25], None)
