"""What `make train` promises: a model that imagines and acts, and a clip that shows it."""

import json
import re
import subprocess

import numpy as np
import pytest
from support import ROOT

import wamkit
from wamkit.launchers.cli import main
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.splits import Role


def make_train(*variables):
    done = subprocess.run(["make", "-n", "train", *variables], cwd=ROOT, capture_output=True, text=True, check=True)
    return done.stdout


def held_out_episodes(settings):
    data = TrainingData(settings.data, settings.run.seed)
    return np.flatnonzero(data._roles[0] == Role.VALIDATION).tolist()


def test_make_train_leaves_a_clip_of_a_held_out_episode(tmp_path):
    found = re.search(r"wam replay runs/tiny/model sample --episode (\d+) .*--video runs/tiny/future.mp4", make_train())
    # The split depends only on the episodes, so one small window of each will do.
    few = {"prepare": {"tile_height": 32, "tile_width": 32, "stride": 500}, "data.shards": tmp_path / "shards"}
    settings = wamkit.load_settings("tiny", few)
    wamkit.prepare("sample", tmp_path / "shards", settings)
    assert int(found[1]) in held_out_episodes(settings)


@pytest.mark.parametrize("variable", ["DATA=demos", "CONFIG=libero", "CLUSTER=mine.yaml", "ARGS=run.dir=elsewhere"])
def test_make_train_does_not_replay_the_sample_to_another_model(variable):
    commands = make_train(variable)
    assert "wam run" in commands and "wam replay" not in commands


@pytest.mark.slow
def test_the_tiny_model_imagines_and_acts(tmp_path, osmesa, capsys):
    """It takes about half an hour on one core, and prints the figures of docs/sample.md."""
    rates = []
    for seed in range(3):
        run = tmp_path / f"seed-{seed}"
        assert main(["run", f"run.dir={run}", f"run.seed={seed}"]) == 0
        # `make eval` has the seed 0, and so other episodes.
        results = wamkit.evaluate(run / "model", "metaworld", out=run / "eval", trials=50, seed=seed + 1, workers=1)
        rates.append(results["success_rate"])

    run = tmp_path / "seed-0"
    reports = []
    for episode in held_out_episodes(wamkit.load_settings("tiny", {"data.shards": run / "shards"})):
        capsys.readouterr()
        words = [f"--episode={episode}", "--replan=1", f"--video={tmp_path / 'future.mp4'}", "--json"]
        assert main(["replay", str(run / "model"), "sample", *words]) == 0
        reports.append(json.loads(capsys.readouterr().out)["future"])
    windows = [report["windows"] for report in reports]
    imagined, repeated = (
        np.average([report[key] for report in reports], weights=windows)
        for key in ("last_frame_mse", "repeated_frame_mse")
    )
    with capsys.disabled():
        print(f"success {rates}; over {sum(windows)} windows, {imagined:.1f} imagined and {repeated:.1f} repeated")
    assert np.mean(rates) >= 0.85 and imagined <= 0.5 * repeated
