"""`wam import`: its models sample as the released code does, and each setting takes effect or is refused."""

import json

import pytest
import torch
from made_models import make_spec, policy_of
from support import DATA

from wamkit.checkpoints.folder import read_model
from wamkit.configs.load import load_settings
from wamkit.launchers.cli import main
from wamkit.pipeline.model.flow import sampling_times

ORACLE = DATA / "oracle"


@pytest.fixture
def run(tmp_path):
    weights = torch.load(ORACLE / "checkpoint.pt", weights_only=True)
    sizes = {
        "action": len(weights["mot"]["mixtures.action.head.bias"]),
        "state": weights["proprio_encoder"]["weight"].shape[1],
    }
    values = {"min": -1, "max": 1, "mean": 0, "std": 1}
    content = {part: {"default": {f"global_{k}": [v] * n for k, v in values.items()}} for part, n in sizes.items()}
    (tmp_path / "stats.json").write_text(json.dumps(content))
    model = {"paradigm": "simple", "video_shift": 5, "action_shift": 5, "head_dim": 32}
    prepare = {"fps": 20, "cameras": "front", "encoders": "tiny"}
    (tmp_path / "own.yaml").write_text(
        json.dumps({"model": model, "prepare": prepare, "data": {"normalization": "minmax"}})
    )

    def run(*words, config=tmp_path / "own.yaml"):
        files = [str(ORACLE / "checkpoint.pt"), f"--stats={tmp_path}/stats.json", f"--out={tmp_path}/model"]
        return main(["import", *files, f"--config={config}", *words])

    return run


def test_an_imported_model_is_told_times_rounded_to_bf16(run, tmp_path):
    assert run() == 0
    architecture = read_model(tmp_path / "model").spec.architecture.model_dump()
    rounding = policy_of(make_spec(**architecture)).model
    exact = policy_of(make_spec(**architecture | {"round_times": False})).model
    times, released = torch.tensor(sampling_times(10, 5)[:4]), torch.tensor([1000, 980, 952, 920]) / 1000
    for expert in ("video", "action"):
        got = getattr(rounding, expert).embed_time(times)[0]
        torch.testing.assert_close(got, getattr(exact, expert).embed_time(released)[0], atol=1e-4, rtol=0)
        assert not torch.allclose(got, getattr(exact, expert).embed_time(times)[0], atol=1e-2)


def test_only_the_papers_presets_follow_the_released_code():
    for name in ("libero", "libero-5shot", "robotwin-heldout", "fastwam-libero", "aloha", "simple-wam", "tiny"):
        settings, is_papers = load_settings(name), "libero" in name or "robotwin" in name
        assert settings.model.round_times == (settings.data.protocol == "paper") == is_papers


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.statistics=all"], "data.statistics has no effect"),
        (["model.lora_rank=4"], "model.lora_rank has no effect"),
        (["train.precision=fp32"], "train.precision has no effect"),
        (["model.layers=9"], "has model.layers="),
        (["--config=simplewam-libero", "prepare.tile_height=64"], "prepare.tile_height would have no effect"),
    ],
)
def test_a_setting_that_import_would_drop_is_refused(run, tmp_path, capsys, words, message):
    assert run(*words) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "model").exists()
