"""The real huggingface-hub client, against a stand-in Hub."""

import hashlib
import json
import os
import re
from unittest.mock import patch

import numpy as np
import pytest
from made_models import make_model, make_run, make_spec, observe
from stand_in_hub import READ, run_hub

from wamkit.checkpoints.export import export_model
from wamkit.configs.errors import UserError
from wamkit.configs.model import WAN
from wamkit.configs.system.hub import download, is_folder
from wamkit.data_prep.encoders import identify_encoders
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy


@pytest.fixture(scope="module")
def shared_hub(tmp_path_factory):
    with run_hub(tmp_path_factory.mktemp("home")) as hub:
        yield hub


@pytest.fixture
def hub(shared_hub):
    for record in (shared_hub.repos, shared_hub.blobs, shared_hub.faults, shared_hub.log):
        record.clear()
    return shared_hub


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("first"), metrics=True)


def act(source, revision=None):
    return Policy.from_pretrained(source, revision).act(**observe(make_spec()))


def run_snippet(card):
    names = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    return names["actions"]


def check(repo):
    from wamkit.checkpoints.publish import check_can_publish

    check_can_publish(repo)


def test_a_published_model_loads_by_name_after_dropped_connections(hub, model):
    (model / "notes.txt").write_text("not part of the model")
    hub.faults += [["^/lfs/", "drop", 1], ["/commit/", "drop", 1], ["/tag/", "drop", 1]]
    status, output = hub.wam("publish", model, "--repo", "lab/a", "--tag", "v1")
    assert (status, [fault[2] for fault in hub.faults]) == (0, [0, 0, 0]), output
    assert hub.repos["lab/a"]["private"]
    assert set(hub.files("lab/a")) == {path.name for path in model.iterdir()} - {"notes.txt"}
    for name in (["lab/a"], ["lab/a", "v1"], ["lab/a@v1"], ["hf://lab/a"]):
        assert np.array_equal(hub.call(act, *name), act(model))
    card = hub.files("lab/a")["README.md"].decode()
    assert 'from_pretrained("lab/a", "v1")' in card
    assert hub.call(run_snippet, card).shape == (32, 7)

    hub.faults.append(["", "drop", 99])
    assert np.array_equal(hub.call(act, "lab/a"), act(model)), "the cache serves a node with no internet"


def test_a_second_try_sends_only_what_did_not_arrive(hub, model):
    weights, plot = (hashlib.sha256(next(model.glob(p)).read_bytes()).hexdigest() for p in ("model*", "*.png"))
    hub.faults.append([plot, 400, 1])
    status, output = hub.wam("publish", model, "--repo", "lab/a", "--public")
    assert status == 1 and "run the command again" in output
    assert hub.files("lab/a") == {} and hub.repos["lab/a"]["private"]
    assert hub.wam("publish", model, "--repo", "lab/a", "--public")[0] == 0
    assert hub.log.count(f"PUT /lfs/{weights}") == 1
    assert np.array_equal(hub.call(act, "lab/a", token=None), act(model))

    status, output = hub.wam("publish", model, "--repo", "lab/a")
    assert status == 1 and "lab/a is public" in output


def test_publishing_waits_for_a_busy_hub(hub, model):
    hub.faults.append(["/commit/", 503, 4])
    status, output = hub.wam("publish", model, "--repo", "lab/a")
    assert (status, hub.faults[0][2]) == (0, 0), output
    assert set(hub.files("lab/a")) == {path.name for path in model.iterdir()} - {"notes.txt"}


def test_branches_move_and_tags_do_not(hub, model, tmp_path):
    later = make_model(tmp_path, step=5)
    for _ in range(2):
        assert hub.wam("publish", model, "--repo", "lab/b", "--tag", "v1")[0] == 0
    before = dict(hub.repos["lab/b"]["refs"])
    status, output = hub.wam("publish", later, "--repo", "lab/b", "--tag", "v1")
    assert status == 1 and "a tag never moves" in output and hub.repos["lab/b"]["refs"] == before
    assert hub.wam("publish", later, "--repo", "lab/b", "--revision", "try/2")[0] == 0
    assert set(hub.files("lab/b", "try/2")) == {path.name for path in later.iterdir()}
    assert np.array_equal(hub.call(act, "lab/b", "try/2"), act(later))
    assert np.array_equal(hub.call(act, "lab/b"), act(model))


def test_a_missing_token_or_permission_is_reported(hub):
    for repo, token, message in [
        ("lab/c", None, "needs a Hub token"),
        ("lab/c", "dummy-wrong", "a token that may write"),
        ("lab/c", READ, "a token that may write"),
        ("others/c", "dummy-write", "check the owner's name"),
        ("c", "dummy-write", "OWNER/NAME"),
    ]:
        with pytest.raises(UserError, match=message) as error:
            hub.call(check, repo, token=token)
        assert "dummy" not in str(error.value)
    assert hub.repos == {}
    hub.call(check, "lab/c")
    hub.call(check, "lab/c")
    assert hub.repos["lab/c"]["private"]
    with pytest.raises(UserError, match="a token that may write"):
        hub.call(check, "lab/c", token=READ)


def test_a_dry_run_lists_the_files_and_asks_nothing(hub, model):
    status, output = hub.wam("publish", model, "--repo", "lab/a", "--dry-run", token=None)
    assert status == 0 and hub.log == []
    listed = {name: int(size.replace(",", "")) for size, name in map(str.split, output.splitlines()[1:])}
    assert listed.pop("README.md") and len(listed) == 3
    assert listed == {name: (model / name).stat().st_size for name in listed}


def test_the_card_gets_results_and_keeps_edits(hub, tmp_path):
    model, results = make_model(tmp_path), tmp_path / "results.json"
    (model / "README.md").write_text((model / "README.md").read_text() + "\nOur own words.\n")
    good = {"benchmark": "metaworld", "success_rate": 0.875, "episodes": 80}
    for wrong, message in [({"success_rate": 87.5}, "from 0 to 1"), ({"weights_hash": "0"}, "other weights")]:
        results.write_text(json.dumps(good | wrong))
        assert message in hub.wam("publish", model, "--repo", "lab/a", "--results", results)[1]
    results.write_text(json.dumps(good))
    assert hub.wam("publish", model, "--repo", "lab/a", "--results", results)[0] == 0
    card = hub.files("lab/a")["README.md"].decode()
    assert "| metaworld | 87.5% | 80 |" in card and "Our own words." in card


def test_damaged_weights_are_not_published(hub, tmp_path):
    file = next(make_model(tmp_path).glob("model*"))
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    status, output = hub.wam("publish", file.parent, "--repo", "lab/a")
    assert status == 1 and "is damaged" in output and hub.blobs == {}


def test_a_model_in_a_bucket_is_published(s3, tmp_path):
    make_run(f"{s3}/run")
    export_model(f"{s3}/run", f"{s3}/model")
    with run_hub(tmp_path) as hub:
        assert hub.wam("publish", f"{s3}/model", "--repo", "lab/a")[0] == 0
        assert np.array_equal(hub.call(act, "lab/a"), act(f"{s3}/model"))


def test_a_checkpoint_is_imported_from_the_hub(hub, model, tmp_path):
    assert main(["export", str(model), "--format", "pt", "--out", str(tmp_path / "pt")]) == 0
    files = {f"release/{path.name}": path.read_bytes() for path in (tmp_path / "pt").iterdir()}
    hub.repos["lab/pt"] = {"private": False, "refs": {"main": hub.store(files)}}
    rest = ["--stats", "hf://lab/pt@main/release/dataset_stats.json", "--config", tmp_path / "pt/wamkit.yaml"]
    status, output = hub.wam("import", "hf://lab/pt/release/model.pt", *rest, "--out", tmp_path / "back")
    assert status == 0, output
    assert np.array_equal(act(tmp_path / "back"), act(model))
    assert "cannot download other.pt" in hub.wam("import", "hf://lab/pt/other.pt", *rest, "--out", tmp_path / "x")[1]


def test_a_mistyped_name_is_reported_after_one_request(hub):
    for fault, cause in [([], "the Hub answers"), ([["", "drop", 99]], "out of reach")]:
        hub.log.clear()
        hub.faults += fault
        with pytest.raises(UserError, match=f"run/model is not a folder here.*{cause}"):
            hub.call(act, "run/model")
        assert len(hub.log) == 1


def act_without_waiting(source):
    with patch("time.sleep"):
        return act(source)


def test_a_download_that_keeps_breaking_off_is_reported_and_can_be_repeated(hub, tmp_path):
    model = make_model(tmp_path, step=7)
    assert hub.wam("publish", model, "--repo", "lab/cut")[0] == 0
    hub.faults.append(["safetensors", "cut", 99])
    with pytest.raises(UserError, match=r"cannot download model-.* of lab/cut.*run the command again"):
        hub.call(act_without_waiting, "lab/cut")
    hub.faults.clear()
    assert np.array_equal(hub.call(act, "lab/cut"), act(model))


def test_one_rule_tells_hub_names_from_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("models", "Wan-AI/Wan2.2-TI2V-5B"):
        (tmp_path / folder).mkdir(parents=True)
    assert all(map(is_folder, ["tiny", "models/typo", "Wan-AI/Wan2.2-TI2V-5B", "./a/b", "~/a", "a/b/c", "s3://a/b"]))
    assert not any(map(is_folder, [WAN, "lab/wan", "lab/wan@try/2", "hf://models/wan"]))
    with pytest.raises(UserError, match="models/typo has no complete vae"):
        identify_encoders("models/typo")
    (tmp_path / WAN).mkdir()
    assert is_folder(WAN)


def download_quickly(name, patience):
    with patch("time.sleep"), patch.dict(os.environ, WAM_STORE_PATIENCE=patience):
        return download(name, "model")


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_waited_for(hub, tmp_path, status):
    model = make_model(tmp_path, step=status)
    for name in ("first", "second"):
        assert hub.wam("publish", model, "--repo", f"lab/{name}-{status}")[0] == 0
    hub.faults.append(["", status, 2])
    assert np.array_equal(hub.call(act_without_waiting, f"lab/first-{status}"), act(model))
    hub.faults.append(["", status, 2])
    assert (hub.call(download_quickly, f"lab/second-{status}", "300") / "config.json").exists()


@pytest.mark.parametrize(("status", "advice"), [(403, "hf auth login"), (503, "run the same command again")])
def test_the_hubs_own_answer_is_named(hub, status, advice):
    hub.faults.append(["", status, 999])
    with pytest.raises((UserError, OSError), match=f"{status}.*{advice}"):
        hub.call(download_quickly, "lab/refused", "0")
    hub.faults.clear()
