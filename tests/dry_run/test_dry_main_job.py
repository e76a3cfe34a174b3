"""The main job on `cuda`: prepare, train and export through `wam run`, and then act."""

import json
import shutil

import pytest
from cases import HERE, on_stand_in
from made_sources import write_lerobot
from support import DATA, SHARED

from wamkit.checkpoints.metrics import read_metrics
from wamkit.pipeline.bench.encoders import write_encoders

STEPS = 3


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # It holds 9 GB.


def test_wam_run_takes_real_demos_to_a_policy_that_replays_its_graph(scratch, record_property):
    droid = SHARED / "data" / "droid_v30"
    source = droid if droid.exists() else DATA / "colours_v30"
    # A second robot, with fewer cameras, so that its latents are padded.
    small = write_lerobot(scratch / "small", [6, 6])
    write_encoders(scratch / "encoders")
    words = ["--config=simple-wam", f"prepare.encoders={scratch / 'encoders'}", "model.init=null", "model.layers=2"]
    words += ["launch.device=cuda", f"train.steps={STEPS}", "train.global_batch=16", f"run.dir={scratch / 'run'}"]
    on_stand_in("wam-run", HERE / "command.py", "run", source, small, *words)
    lines = read_metrics(str(scratch / "run"))
    assert [(line["step"], line["skipped"]) for line in lines] == [(step + 1, False) for step in range(STEPS)]
    assert any(key.endswith("action_mse/small") for key in lines[-1]), "the run ends with a validation"

    output = on_stand_in("policy", HERE / "acting.py", scratch / "run" / "model", scratch / "encoders", "small")
    first, second = json.loads(output.splitlines()[-1])
    record_property("main_job", {"source": source.name, "steps": len(lines)})
    assert first["captured"] > 0 == first["stray"]
    assert (second["replays"], second["captured"], second["kernels_loaded"]) == (1, 0, 0)
