"""`wam study`: its plan, its statistics, its report, and a whole small study in Meta-World."""

import base64
import io
import json
import os
import re
import shutil
import signal
import subprocess

import av
import numpy as np
import pytest
from made_studies import small_study
from servers import wait_for
from support import WAM, wam

from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.store import committed_steps, write_run
from wamkit.configs.load import load_settings
from wamkit.configs.study import load_study
from wamkit.configs.system import storage
from wamkit.launchers.cli import main
from wamkit.pipeline.study.folder import StudyFolder
from wamkit.pipeline.study.plan import plan_study, read_plan, write_plan
from wamkit.pipeline.study.report import write_report
from wamkit.pipeline.study.scores import Score, difference, score_of
from wamkit.pipeline.training.resume import plan_session


@pytest.mark.parametrize(
    ("name", "runs", "evaluations"), [("metaworld", 30, 50), ("libero", 69, 126), ("robotwin", 12, 15), ("draws", 6, 6)]
)
def test_rows_that_train_alike_share_their_runs(name, runs, evaluations):
    plan = plan_study(load_study(name), [])
    cells = [cell for cells in plan.runs().values() for cell in cells]
    assert (len(plan.runs()), len({cell.folder for cell in cells}), len(cells)) == (runs, evaluations, evaluations)
    settings = [plan.settings(cells[0], "out", "shards") for cells in plan.runs().values()]
    trained = {
        (s.model.row, s.model.future, s.model_dump_json(include={"data", "train"}), s.run.seed) for s in settings
    }
    assert len(trained) == runs


@pytest.mark.parametrize("name", ["libero", "robotwin"])
def test_the_papers_studies_train_as_the_papers_presets_do(name):
    plan = plan_study(load_study(name), [])
    for cell, *_ in (cells for cells in plan.runs().values() if cells[0].model == "simple"):
        preset = load_settings(name if cell.split == "full" else f"{name}-{cell.split.replace('-shot', 'shot')}")
        ours, apart = plan.settings(cell, "out", "shards"), {"shards", "split_seed"}
        assert (ours.train, ours.model, ours.prepare) == (preset.train, preset.model, preset.prepare)
        assert ours.data.model_dump(exclude=apart) == preset.data.model_dump(exclude=apart)


def test_a_setting_on_the_command_line_holds_for_every_split():
    plan = plan_study(load_study("libero"), ["train.steps=7"])
    assert {plan.settings(cells[0], "out", "shards").train.steps for cells in plan.runs().values()} == {7}


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        ({"seed": [1]}, [], "did you mean seeds"),
        ({"seeds": [1, 1]}, [], "seeds names a value twice"),
        ({"splits": {"../x": None}}, [], "should match pattern"),
        ({"columns": {"clean": {"ful": None}}}, [], "did you mean full"),
        ({"splits": {"full": None, "few": None}}, [], "no column scores the split few"),
        ({"splits": {"full": {"data.demos": 1}}}, [], "unknown setting data.demos"),
        ({"splits": {"full": {"prepare.text_len": 9}}}, [], "share one set of shards"),
        ({"splits": {"full": {"data.demos_per_task": 1}}}, ["data.demos_per_task=2"], "makes the split full"),
        ({"columns": {"clean": {"full": {"tasks": "door-opn"}}}}, [], "did you mean door-open"),
        ({"columns": {"clean": {"full": {"trial": 1}}}}, [], "did you mean trials"),
        ({"ablations": {"columns": "clean", "video_steps": 3}}, [], "a chunk has 2 steps"),
        ({"paper": {"simple": {"clen": 1}}}, [], "did you mean clean"),
        ({"record": None}, [], "give the demos"),
        ({"settings": {"train.steps=5": None}}, [], "write train.steps: 5"),
        ({}, ["eval.trials=3"], "belongs in the study file"),
        ({}, ["--only=report"], "holds no study"),
        ({}, ["model.paradigm=latent"], "a study sets model.paradigm"),
        ({"video_stage": {"train.step": 1}}, [], "did you mean train.steps"),
        ({"video_stage": {"run.seed": 1}}, [], "a study sets run.seed for its video stage"),
        ({"video_stage": {"train": {"action_draws": 2}}}, [], "has no actions, so train.action_draws"),
        ({"video_stage": {"model.width": 48}}, [], "move it from video_stage"),
        ({"video_stage": {}, "splits": {"full": {"model.init": "a"}}}, [], "move model.init from splits.full"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, capsys, change, words, message):
    assert main(["study", small_study(tmp_path, **change), f"--out={tmp_path / 'out'}", *words]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_study_goes_on_as_it_began_after_its_preset_has_changed(tmp_path, small_shards, capsys):
    out, preset = tmp_path / "out", tmp_path / "preset.yaml"
    preset.write_text("extends: tiny")
    test = {"benchmark": "robotwin", "protocol": "paper", "groups": "demo_clean"}
    study = small_study(tmp_path, config=str(preset), eval=test)
    words = [str(small_shards), f"--out={out}", "--only=prepare"]
    assert main(["study", study, *words]) == 0
    # Its first run has begun, in a release that had neither of the two settings below.
    folder = StudyFolder(str(out), read_plan(str(out)))
    (run,) = folder.runs
    begun = plan_session(folder.settings(run, str(small_shards))).run
    begun.settings["data"].pop("protocol", None)
    begun.settings["model"].pop("round_times", None)
    write_run(folder.at(run), begun)
    (out / run / "eval").mkdir()
    (out / "study.json").write_text(json.dumps(json.loads((out / "study.json").read_text()) | {"format_version": 1}))

    preset.write_text("{extends: tiny, data.protocol: paper, model.round_times: true}")
    assert main(["study", study, *words]) == 1
    assert f"name {out}/study.json as the study" in capsys.readouterr().err
    for _ in range(2):
        assert main(["study", str(out / "study.json"), *words]) == 0
    folder = StudyFolder(str(out), read_plan(str(out)))
    settings = folder.settings(run, "shards")
    assert (settings.data.protocol, settings.model.round_times) == ("default", False)
    assert folder.plan.options(folder.runs[run][0])["protocol"] == "paper-like"


@pytest.mark.parametrize("place", ["settings", "split", "override"])
def test_a_stored_study_with_a_renamed_key_goes_on(tmp_path, small_shards, place):
    out, key = tmp_path / "out", "data.zero_pad_actions"
    study = small_study(tmp_path, splits={"full": {"data": {"zero_pad_actions": [0]}} if place == "split" else None})
    plan = plan_study(load_study(study), [f"{key}=[0]"] if place == "override" else [])
    if place == "settings":
        plan.study.settings[key] = [0]
    write_plan(str(out), plan)
    (out / "study.json").write_text((out / "study.json").read_text().replace("zero_pad_actions", "delta_actions"))
    assert "delta_actions" in (out / "study.json").read_text()
    assert read_plan(str(out)) == plan
    assert main(["study", str(out / "study.json"), str(small_shards), f"--out={out}", "--only=prepare,report"]) == 0
    folder = StudyFolder(str(out), read_plan(str(out)))
    assert [folder.settings(run, "shards").data.zero_pad_actions for run in folder.runs] == [(0,)]


def test_a_report_imports_no_benchmark_that_the_study_names(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "named_benchmark.py").write_text("raise RuntimeError('it was imported')")
    study = load_study(small_study(tmp_path, eval={"benchmark": "named_benchmark:Mine"}))
    write_plan(str(tmp_path / "out"), plan_study(study, []))
    assert main(["study", f"--out={tmp_path / 'out'}", "--only=report"]) == 0
    assert "not yet" in (tmp_path / "out/report.html").read_text()


def test_a_folder_of_other_files_is_left_alone(tmp_path, capsys):
    assert main(["study", small_study(tmp_path), f"--out={tmp_path}"]) == 1
    assert "holds other files" in capsys.readouterr().err


def paired(*seeds):
    """Two scores, from each seed's pairs of outcomes."""
    keyed = {(seed, trial): pair for seed, pairs in enumerate(seeds) for trial, pair in enumerate(pairs)}
    return [Score(0, 0, 0, {}, {key: pair[side] for key, pair in keyed.items()}) for side in (0, 1)]


def test_a_paired_interval_covers_the_truth_and_is_narrower_than_an_unpaired_one():
    random, covered = np.random.default_rng(0), 0
    for _ in range(400):
        kinds = random.choice(4, 60, p=[0.45, 0.15, 0.05, 0.35])
        low, high = difference(*paired([(int(kind < 2), int(kind % 2 == 0)) for kind in kinds])).interval
        covered += low <= 0.1 <= high
        assert high - low < 2 * 1.96 * np.sqrt((0.6 * 0.4 + 0.5 * 0.5) / 60)
    assert 0.93 < covered / 400 < 0.99


def test_a_difference_is_not_clear_if_a_seed_disagrees():
    wins, loses = [(1, 0)] * 20, [(0, 1)] + [(0, 0)] * 19
    assert difference(*paired(wins, wins)).is_clear
    mixed = difference(*paired(wins, wins, loses))
    assert (mixed.interval[0] > 0, mixed.is_clear, mixed.by_seed) == (True, False, {0: 1, 1: 1, 2: -0.05})


def test_a_seed_counts_only_when_whole_and_the_report_says_so(tmp_path):
    title, both = "<script>{{ 7 * 7 }}</script>", {"a": None, "b": None}
    shape = {"seeds": [0, 1, 2], "splits": both, "columns": {"clean": both}, "paper": {"simple": {"clean": 73.6}}}
    plan = plan_study(load_study(small_study(tmp_path, title=title, **shape)), ["data.shards=s3://secret/shards"])
    folder = StudyFolder(str(tmp_path / "out"), plan)
    found = {(0, "a"): (3, 0), (0, "b"): (1, 0), (1, "a"): (4, 0), (2, "a"): (4, 0), (2, "b"): (4, 1)}
    for cell in plan.cells(plan.rows[0], "clean"):
        if counts := found.get((cell.seed, cell.split)):
            results = {"successes": counts[0], "episodes": 4, "crashed": counts[1]}
            storage.write_manifest(folder.at(cell.folder, "results.json"), "results", 1, results)
    assert score_of(folder, plan.rows[0], "clean")[:4] == (12, 16, 1, {0: 0.5, 2: 1})
    write_report(folder)
    page = (tmp_path / "out" / "report.html").read_text()
    assert all(
        text in page
        for text in ("2 of 6 evaluations", "75.0%", "1 more crashed", "paper 73.6%", "&lt;script&gt;{{ 7 * 7 }}")
    )
    assert not any(text in page for text in ("<script", "secret", str(tmp_path)))
    assert plan_study(plan.study, ["train.steps=20"]).paper == {}


def test_a_stop_between_two_commands_is_in_good_order(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("wamkit.launchers.workflows.study._do_work", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main(["study", "metaworld", f"--out={tmp_path}"]) == 75
    assert "The same command goes on" in capsys.readouterr().err


@pytest.mark.slow
def test_a_study_is_stopped_goes_on_and_refuses_to_mix_unlike_runs(tmp_path, osmesa, capsys):
    ablations = {"columns": "clean", "video_steps": [1, 2], "future": "queries"}
    study, out = small_study(tmp_path, paradigms=["explicit", "simple"], ablations=ablations), tmp_path / "out"
    first = out / "runs/full/explicit/seed-0"
    words = ["study", study, f"--out={out}"]
    with subprocess.Popen([*WAM, *words], stderr=subprocess.PIPE, text=True) as stopped:
        wait_for((first / "model/config.json").exists, 200)
        stopped.send_signal(signal.SIGTERM)
        assert "Traceback" not in stopped.communicate(timeout=60)[1]
    assert stopped.returncode == 75
    done = wam(*words)
    assert re.findall(r"== runs/full/([\w-]+)/seed-0$", done.stderr, re.MULTILINE) == ["simple", "simple-queries"]
    assert read_model(out / "runs/full/simple-queries/seed-0/model").spec.architecture.future == "queries"
    ids = {json.loads(file.read_text())["model_id"] for file in first.glob("eval/*/results.json")}
    assert len(ids) == 2

    scores = json.loads((out / "scores.json").read_text())
    assert scores["unfinished"] == []
    assert scores["video_steps"]["scores"]["2"] == scores["paradigms"]["scores"]["explicit"]
    assert scores["paradigms"]["differences"]["simple − explicit"]["clean"]["episodes"] == 2
    assert list(scores["future"]["differences"]) == ["queries − noise"]
    assert json.loads((out / "timing.json").read_text())["ms"].keys() == {"explicit", "explicit@1", "simple"}
    sources = re.findall(r'(?:src|href)="([^"]*)"', (out / "report.html").read_text())
    assert [source.partition(";")[0] for source in sources] == ["data:image/svg+xml"] * 2 + ["data:video/mp4"] * 2
    with av.open(io.BytesIO(base64.b64decode(sources[-1].partition(",")[2]))) as video:
        assert [frame.width for frame in video.decode(video=0)] == [128] * 3

    def refused(*more):
        assert main([*words, *more]) == 1
        return capsys.readouterr().err

    shutil.rmtree(out / "runs/full/simple-queries/seed-0/model")
    assert "==" not in wam(*words).stderr
    assert "train.lr: 0.002 → 1.0" in refused("train.lr=1")
    assert "prepare.tile_height: 32 → 64" in refused("prepare.tile_height=64")
    assert "not the study that last ran" in refused("--only=report", "train.steps=99")
    assert "without some of this data" in refused("sample")
    results = first / "eval/clean/results.json"
    true = json.loads(results.read_text())
    for change, message in [
        ({"weights_hash": "0"}, "other weights"),
        ({"max_steps": 9}, "played with max_steps 9"),
        ({"versions": {"mujoco": "1.0"}}, "played with mujoco 1.0"),
    ]:
        results.write_text(json.dumps(true | change))
        assert message in refused()

    # More trials reuse the models and the episodes.
    kept = {file: file.stat().st_mtime_ns for file in out.glob("runs/full/simple/seed-0/eval/*/episodes/*")}
    more = small_study(tmp_path, columns={"clean": {"full": {"trials": 3}}})
    wam("study", more, f"--out={out}")
    assert json.loads((out / "scores.json").read_text())["paradigms"]["scores"]["simple"]["clean"]["episodes"] == 3
    assert [file.stat().st_mtime_ns for file in kept] == list(kept.values()) != []


@pytest.mark.slow
def test_a_run_that_fails_does_not_hold_up_the_others(tmp_path, small_shards):
    splits = {"wild": {"train.lr": 1e30, "train.steps": 9}, "full": None}
    study = small_study(tmp_path, splits=splits, columns={"clean": dict.fromkeys(splits)})
    done = wam("study", study, small_shards, f"--out={tmp_path / 'out'}", "--only=train", status=1)
    assert "not finished: runs/wild/simple/seed-0;" in done.stderr
    assert (tmp_path / "out/runs/full/simple/seed-0/model/config.json").exists()


def test_a_signal_to_the_whole_process_group_saves_the_run(tmp_path, small_shards):
    words = ["study", small_study(tmp_path), small_shards, f"--out={tmp_path / 'out'}", "--only=train"]
    run = tmp_path / "out/runs/full/simple/seed-0"
    with subprocess.Popen([*WAM, *words, "train.steps=99999", "checkpoint.every=99999"], process_group=0) as study:
        wait_for((run / "metrics.jsonl").exists, 200)
        os.killpg(study.pid, signal.SIGTERM)
    assert study.returncode == 75
    assert committed_steps(str(run))


def test_data_that_the_simulator_cannot_play_is_refused_before_training(tmp_path, small_shards, capsys):
    assert main(["study", small_study(tmp_path), str(small_shards), f"--out={tmp_path / 'out'}"]) == 1
    assert "metaworld takes 4 action values, and the data has" in capsys.readouterr().err
    assert not (tmp_path / "out/runs").exists()
