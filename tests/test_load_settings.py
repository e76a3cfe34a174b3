"""`load_settings` as a Python program calls it, and the files that it must not trust."""

import json
import pickle
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from support import DATA

from wamkit.configs.errors import UserError
from wamkit.configs.load import load_layers, load_settings
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.stored import upgrade_override, upgrade_settings
from wamkit.configs.study import load_study


def test_every_form_of_overrides_gives_the_same_settings(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: tiny")
    words = ["run.dir=runs/a", "data.held_out=a,b", "prepare.sources={demos/a: {stride: 2}}", "train.epochs=3"]
    mapping = {
        "run": {"dir": Path("runs/a")},
        "data.held_out": ("a", Path("b")),
        "prepare.sources": {Path("demos/a"): {"stride": 2}},
        "train.epochs": 3,
    }
    assert load_settings(tmp_path / "own.yaml", mapping) == load_settings("tiny", words) != load_settings()
    assert load_settings("tiny", "train.steps=7").train.steps == 7
    with pytest.raises(UserError, match="write key=value"):
        load_settings("tiny", [("train.steps", 7)])


def test_a_path_is_never_a_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("libero").write_text("run.seed: 5")
    assert (load_settings(Path("libero")).run.seed, load_settings("libero").run.seed) == (5, 0)


def test_an_objectives_arguments_are_plain_values():
    arguments = load_settings("tiny", ["train.objective_args={weight: 0.50, steps: 2}"]).train.objective_args
    assert [(value, type(value)) for value in arguments.values()] == [(0.5, float), (2, int)]
    with pytest.raises(UserError, match=r"train.objective_args=\{weight: VALUE\}"):
        load_settings("tiny", ["train.objective_args.weight=0.5"])


def test_chosen_keys_travel_with_the_settings_but_are_no_part_of_them(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: tiny\nprepare: {text_len: 32}")
    settings = load_settings(tmp_path / "own.yaml", ["run.seed=0"])
    for copy in (settings, settings.model_copy(), settings.model_copy(deep=True), pickle.loads(pickle.dumps(settings))):
        assert copy.chosen_keys == ("prepare.text_len", "run.seed")
    preset = load_settings("tiny")
    assert preset.chosen_keys == () and preset == settings and preset.model_dump_json() == settings.model_dump_json()


def test_replace_checks_the_new_values_and_keeps_the_rest():
    words = ["prepare.stride=2", "prepare.sources={a: {task: b}}"]
    settings = load_settings("libero", words)
    replaced = settings.replace({"run.dir": Path("runs/a"), "train.steps": 7})
    loaded = load_settings("libero", [*words, "run.dir=runs/a", "train.steps=7"])
    assert replaced.model_dump(exclude_unset=True) == loaded.model_dump(exclude_unset=True)
    assert replaced.chosen_keys == loaded.chosen_keys and settings.run.dir is None
    for wrong, message in [
        ({"train.stpes": 1}, "did you mean train.steps"),
        ({"parallel.tensor": 5}, "does not divide"),
        ({"prepare.tile_height": 64}, "would have no effect"),
    ]:
        with pytest.raises(UserError, match=message):
            settings.replace(wrong)


def test_cameras_go_side_by_side_unless_tiles_are_given():
    tiles = PrepareSettings(tile_height=32, tile_width=64).tiles_for(["a", "b"])
    assert [tuple(dict(tile).values()) for tile in tiles] == [("a", 32, 64, 0, 0), ("b", 32, 64, 0, 64)]
    assert PrepareSettings(tiles=tiles).tiles_for(["c"]) == tiles


def test_a_renamed_key_is_upgraded_where_it_was_stored_and_explained_where_it_is_typed(tmp_path):
    assert upgrade_settings({"data.delta_actions": [1]}) == {"data.zero_pad_actions": [1]}
    assert upgrade_override("data.delta_actions=0,1") == "data.zero_pad_actions=0,1"
    assert upgrade_override("run.dir=data.delta_actions") == "run.dir=data.delta_actions"
    record = json.loads((DATA / "run_v1/run.json").read_text())["settings"]
    record["data"]["delta_actions"] = [1]
    (tmp_path / "record.yaml").write_text(json.dumps(record))
    settings = load_settings(tmp_path / "record.yaml")
    assert (settings.data.zero_pad_actions, settings.chosen_keys) == ((1,), ())

    (tmp_path / "own.yaml").write_text("data: {delta_actions: [1]}")
    for arguments in [(tmp_path / "own.yaml",), ("tiny", ["data.delta_actions=1"])]:
        with pytest.raises(UserError, match=r"now called data.zero_pad_actions.*0 past an episode's end"):
            load_settings(*arguments)


@pytest.fixture
def web(tmp_path):
    """The URL at which `tmp_path` is served."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train.objective", "lab:Loss"),
        ("train.callbacks", "[known, 'lab:Log']"),
        ("prepare.reader", "lab:Reader"),
        ("prepare.sources", "{a: {reader: 'lab:Reader'}}"),
    ],
)
def test_a_downloaded_file_may_not_name_code(tmp_path, web, key, value):
    (tmp_path / "code.yaml").write_text(f"{key}: {value}")
    (tmp_path / "own.yaml").write_text(f"extends: {web}/code.yaml")
    (tmp_path / "via.yaml").write_text(f"extends: {tmp_path}/code.yaml")
    for config in (f"{web}/code.yaml", tmp_path / "own.yaml", f"{web}/via.yaml"):
        with pytest.raises(UserError, match=f"give {key} on the command line"):
            load_settings(config)
    assert load_settings(f"{web}/code.yaml", [f"{key}={value}"]) == load_settings(tmp_path / "code.yaml")


def test_a_downloaded_file_may_name_what_is_installed(tmp_path, web):
    (tmp_path / "a.yaml").write_text("train.objective: flow\nprepare.sources: {'s3://a/b': {instruction: 'do: it'}}")
    assert load_settings(f"{web}/a.yaml") == load_settings(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"train": {"objective": "lab:Loss"}}},
        {"splits": {"full": {"train.callbacks": ["lab:Log"]}}},
        {"video_stage": {"train.objective": "lab:Loss"}},
        {"config": "code.yaml"},
        {"eval": {"benchmark": "lab:Bench"}},
        {"columns": {"clean": {"full": {"benchmark": "lab:Bench"}}}},
    ],
)
def test_a_downloaded_study_may_not_name_code(tmp_path, web, change):
    study = {"splits": {"full": {}}, "columns": {"clean": "full"}, "eval": {"benchmark": "metaworld"}}
    (tmp_path / "code.yaml").write_text("train.objective: lab:Loss")
    (tmp_path / "study.yaml").write_text(json.dumps(study | change))
    assert load_study(str(tmp_path / "study.yaml")).title == "study"
    with pytest.raises(UserError, match="names code"):
        load_study(f"{web}/study.yaml")
    if "lab:Bench" not in str(change):
        assert load_study(f"{web}/study.yaml", ["train.objective=lab:Loss", "train.callbacks=lab:Log"]).title == "study"
    with pytest.raises(UserError, match="names code"):
        load_layers(f"{web}/code.yaml", [{"run.seed": 1}])
