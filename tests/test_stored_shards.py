"""Shards that an earlier release made still open. Never remake tests/data/shards_v1: add a folder for a new format.

It is `wam prepare` of colours_v21, and then of one of its videos as a clip, with 32×32 tiles and `prepare.stride=16`.
"""

import shutil

import pyarrow.parquet
import pytest
import torch
from made_sources import edit_json, run
from support import DATA

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError
from wamkit.configs.model import Architecture
from wamkit.data_prep import shards
from wamkit.data_prep.shards.verify import find_damage
from wamkit.pipeline.data.batches import training_batches
from wamkit.pipeline.data.dataset import TrainingData

STORED = str(DATA / "shards_v1")


def test_they_hold_what_they_did():
    stored = shards.ShardSet(STORED)
    assert find_damage(stored) == []
    assert stored.label(0, 4) == {
        "source": "colours_v21",
        "episode": 1,
        "frame": 16,
        "instruction": "öffne die Schublade",
    }
    table = pyarrow.parquet.read_table(DATA / "colours_v21/data/chunk-000/episode_000001.parquet")
    assert stored.window(0, 4)["actions"].tolist() == table["action"].to_pylist()[16:48]
    assert stored.text(0, stored.indexes[0].windows[4]["text"]).shape == (4, 64)


@pytest.mark.parametrize(
    ("version", "windows", "fingerprint"), [(1, 18, "fd08645a41e9c20f"), (2, 21, "38ac7022d83370af")]
)
def test_a_run_on_either_version_would_resume(version, windows, fingerprint):
    data = TrainingData(DataSettings(shards=STORED, workers=0), 0, version)
    assert (data.epoch_size, data.fingerprint) == (windows, fingerprint)
    assert data.scaling().action.max[3:] == (5, 60)
    ((batch, _),) = training_batches(data, data.spec(Architecture()), 0, [range(windows)], pin=False)
    assert (batch.latents.shape, batch.latents.dtype) == ((windows, 48, 3, 2, 4), torch.bfloat16)
    assert batch.has_actions.sum() == batch.visible.all(dim=(1, 2)).sum() == 18


def test_their_finished_parts_still_commit_to_the_same_index(tmp_path):
    manifest = shards.latest(STORED)
    shutil.copytree(STORED, tmp_path / "set", ignore=shutil.ignore_patterns("index", "versions", "manifest.json"))
    again = shards.commit(str(tmp_path / "set"), manifest.inputs, [entry.source for entry in manifest.sources])
    assert again.sources == manifest.sources


def test_they_finish_when_half_prepared_and_a_run_keeps_its_fingerprint(tmp_path):
    unfinished = shutil.ignore_patterns("index", "versions", "manifest.json", "2771*", "text-000000.json")
    out = shutil.copytree(STORED, tmp_path / "set", ignore=unfinished)
    (tar,) = out.glob("shards/*/*.tar")
    written = tar.stat().st_ino
    run(DATA / "colours_v21", out, "prepare.stride=16")
    assert tar.stat().st_ino == written
    assert TrainingData(DataSettings(shards=str(out), workers=0), 0).fingerprint == "fd08645a41e9c20f"


def test_they_take_a_source_with_names(tmp_path):
    out, more = shutil.copytree(STORED, tmp_path / "set"), shutil.copytree(DATA / "colours_v21", tmp_path / "more")
    assert run(DATA / "colours_v21", out, "prepare.stride=16").manifest.version == 2
    edit_json(more / "meta/info.json", lambda info: info["features"]["action"].update(names=list("rgbef")))
    with pytest.raises(UserError, match="6 of the 6 episodes of more"):
        run([DATA / "colours_v21", more], out, "prepare.stride=16")
    manifest = run(more, out, "prepare.stride=16", "prepare.swap_red_blue=true", "prepare.name=bgr").manifest
    assert (manifest.version, manifest.inputs.action_names) == (3, tuple("rgbef"))
    assert TrainingData(DataSettings(shards=str(out), workers=0), 0, 2).fingerprint == "38ac7022d83370af"
