"""A run and a model folder that an earlier release stored still open. Never remake them: add folders for a new format.

They are two steps on tests/data/shards_v1, and the export of those.
"""

import json

import pytest
import torch
from made_models import observe
from support import DATA

from wamkit.checkpoints import store
from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import read_model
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


def test_the_run_exports_to_the_same_model(tmp_path):
    export_model(str(RUN), str(tmp_path / "model"))
    new, old = read_model(tmp_path / "model"), read_model(MODEL)
    assert new.spec == old.spec
    torch.testing.assert_close(dict(new.tensors()), dict(old.tensors()), rtol=0, atol=0)


def test_the_model_acts_as_it_did():
    policy = Policy.from_pretrained(MODEL, device="cpu")
    actions = policy.act(**observe(policy.spec))
    assert actions[-1] == pytest.approx([326.4572, 5.9799, 117.5015, 2.96, 40.2212], rel=1e-4)
