"""A run and a model folder that an earlier release stored still open. Never remake them: add folders for a new format.

They are two steps on tests/data/shards_v1, and the export of those.
"""

import json
import shutil

import pytest
import torch
from made_models import observe
from ranks import assert_same_bits, distance, job, launch, tensors_of
from support import DATA

from wamkit.checkpoints import store
from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import read_model
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.pipeline import Policy
from wamkit.pipeline.training.resume import plan_session

RUN, MODEL = DATA / "run_v1", DATA / "model_v1"


def test_the_run_would_resume(tmp_path):
    (tmp_path / "then.yaml").write_text(json.dumps(store.read_run(str(RUN)).settings))
    now = [f"run.dir={RUN}", f"data.shards={DATA / 'shards_v1'}", "train.steps=3"]
    session = plan_session(load_settings(str(tmp_path / "then.yaml"), now))
    assert session.progress == store.Progress(step=2, samples=8, updates=2)
    weights, *moments = (dict(session.checkpoint.tensors(kind)) for kind in store.KINDS)
    assert all(tensors.keys() == weights.keys() for tensors in moments)


def test_a_run_with_the_old_name_of_zero_pad_actions_resumes_to_the_same_bits(tmp_path):
    jobs = []
    for name, key, values in [
        ("old", "delta_actions", [0, 1]),
        ("new", "zero_pad_actions", [0, 1]),
        ("unpadded", "delta_actions", []),
    ]:
        run = shutil.copytree(RUN, tmp_path / name)
        for file in run.rglob("*.json"):
            file.write_text(file.read_text().replace('"delta_actions": []', f'"{key}": {values}'))
        # The file that a queued job reads lists every setting, under the names of its day.
        config = tmp_path / f"{name}.yaml"
        config.write_text(json.dumps(json.loads((run / "run.json").read_text())["settings"]))
        words = [f"data.shards={DATA / 'shards_v1'}", f"data.zero_pad_actions={values}", "train.steps=4"]
        jobs.append(job(run, *words, config=str(config)))
    with pytest.raises(UserError, match=r"by adding: 'data.zero_pad_actions=\[0, 1\]'"):
        plan_session(load_settings(jobs[0]["config"], [*jobs[0]["words"], "data.zero_pad_actions=[]"]))
    launch(1, jobs)
    assert store.committed_steps(str(tmp_path / "old")) == [2, 4]
    assert_same_bits(tmp_path / "old", tmp_path / "new")
    assert distance(tensors_of(tmp_path / "old"), tensors_of(tmp_path / "unpadded")) > 0


def test_the_run_exports_to_the_same_model(tmp_path):
    export_model(str(RUN), str(tmp_path / "model"))
    new, old = read_model(tmp_path / "model"), read_model(MODEL)
    assert new.spec == old.spec
    torch.testing.assert_close(dict(new.tensors()), dict(old.tensors()), rtol=0, atol=0)


def test_the_model_acts_as_it_did():
    policy = Policy.from_pretrained(MODEL, device="cpu")
    actions = policy.act(**observe(policy.spec))
    assert actions[-1] == pytest.approx([326.4572, 5.9799, 117.5015, 2.96, 40.2212], rel=1e-4)
