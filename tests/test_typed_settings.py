"""What a user types stays as typed, and takes effect or is refused."""

import json
import pickle
import signal
import time

import pytest
from support import DATA

from wamkit.configs.cluster import load_cluster
from wamkit.configs.errors import UserError
from wamkit.configs.files import PRESETS
from wamkit.configs.load import load_settings
from wamkit.configs.study import load_study
from wamkit.configs.system.signals import on_stop_signal
from wamkit.launchers.cli import main
from wamkit.pipeline.study.plan import plan_study, read_plan, shared_settings, write_plan

STUDY = "splits: {full: }\ncolumns: {clean: full}\neval: {benchmark: metaworld}\n"


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "file.yaml").write_text(text)
        return str(tmp_path / "file.yaml")

    return save


@pytest.mark.parametrize("text", ["1.10", "2026_01_04", "0123", "1e-4", "0x1F", "+5", "2026-01-04", ".inf", "0x_"])
def test_text_that_looks_like_a_number_stays_as_typed(saved, text):
    got = load_settings(saved(f"run: {{dir: {text}}}\ndata:\n  held_out: {text}\n  weights: {{{text}: 2}}"))
    assert (got.run.dir, got.data.held_out, got.data.weights) == (text, (text,), {text: 2})
    got = load_settings("tiny", [f"data.held_out=[{text}]", f"prepare.sources={{{text}: {{task: {text}}}}}"])
    assert (got.data.held_out, got.prepare.sources[text].task) == ((text,), text)
    cluster = load_cluster(saved(f"account: {text}\nsbatch: {{comment: {text}}}"))
    assert (cluster.account, cluster.sbatch) == (text, {"comment": text})
    study = load_study(saved(f"{STUDY}title: {text}\nsettings: {{data.video_only: [{text}]}}"))
    study = pickle.loads(pickle.dumps(study))  # as it reaches a study's processes
    assert (study.title, shared_settings(study, []).data.video_only) == (text, (text,))


def test_numbers_are_still_numbers(saved, tmp_path):
    got = load_settings(saved("parallel: {bucket: 2e8}\ntrain: {steps: 1_000, lr: 3e-4}\nrun.seed: 010"))
    assert (got.parallel.bucket, got.train.steps, got.train.lr, got.run.seed) == (200_000_000, 1000, 3e-4, 10)
    assert type(got.train.steps) is int and type(got.train.lr) is float
    write_plan(str(tmp_path), plan := plan_study(load_study("metaworld"), []))
    assert read_plan(str(tmp_path)) == plan


def test_brackets_on_the_command_line_are_text_to_a_setting_that_is_text():
    got = load_settings("tiny", ["run.dir=[old]", "prepare.prompt={arm} does {task}"])
    assert (got.run.dir, got.prepare.prompt) == ("[old]", "{arm} does {task}")


@pytest.mark.parametrize(
    ("load", "text", "message"),
    [
        (load_settings, "model:\n  init:\n", "model.init is blank"),
        (load_settings, "model.init:  # to do", "model.init is blank"),
        (load_settings, "extends:", "extends is blank"),
        (load_settings, "prepare: {sources: {a: {task: }}}", "prepare.sources.a.task is blank"),
        (load_settings, "train.lr: 1\ntrain: {lr: 2}", "train.lr is given twice"),
        (load_settings, "model.lora_rank: true", "lora_rank takes a number"),
        (load_cluster, "gpus:", "gpus is blank"),
        (load_study, STUDY + "settings:\n  model:\n    init:", "settings.model.init is blank"),
        (load_study, STUDY.replace("full: }", "full: {data.demos_per_task: }}"), "demos_per_task is blank"),
    ],
)
def test_a_value_that_would_be_dropped_or_guessed_is_refused(saved, load, text, message):
    with pytest.raises(UserError, match=message):
        load(saved(text))


def test_a_blank_on_the_command_line_is_refused():
    with pytest.raises(UserError, match=r"data\.held_out is blank"):
        load_settings("tiny", ["data.held_out="])


def nested_aliases(template):
    rows = [f"a{n}: &a{n} " + template % ", ".join([f"*a{n - 1}"] * 9) for n in range(1, 9)]
    return "{" + ", ".join(["a0: &a0 {x: 1}", *rows]) + "}"


@pytest.mark.parametrize(
    "text",
    [nested_aliases("[%s]"), nested_aliases("{<<: [%s]}"), "[" * 600 + "]" * 600, "[&a [*a]]"],
    ids=["aliases", "merges", "deep", "cycle"],
)
def test_yaml_without_end_is_refused_at_once(saved, text):
    started = time.process_time()
    with pytest.raises(UserError, match=r"too large|too deeply"):
        load_settings(saved(f"data.weights: {text}"))
    with pytest.raises(UserError, match=r"too large|too deeply"):
        load_settings("tiny", [f"data.weights={text}"])
    assert time.process_time() - started < 5


def test_an_unknown_preset_lists_them_all():
    with pytest.raises(UserError) as error:
        load_settings("qqq")
    assert set(str(error.value).rpartition(": ")[2].split(", ")) == {path.stem for path in PRESETS.glob("*.yaml")}


@pytest.mark.parametrize(
    ("void", "meant"),
    [
        ("prepare.tile_height=128", "prepare.tiles=null"),
        ("model.lora_alpha=8", "model.lora_rank=4"),
        ("wandb.project=mine", "wandb.mode=disabled"),
    ],
)
def test_a_setting_that_another_makes_void_is_refused(capsys, void, meant):
    assert main(["plan", "--config=libero", void]) == 1
    assert f"{void.partition('=')[0]} would have no effect" in capsys.readouterr().err
    assert main(["plan", "--config=libero", "model.layers=1", void, meant]) == 0


SHARDS = DATA / "shards_v1"


@pytest.mark.parametrize(
    "word",
    [
        *["tile_height=64", "text_len=8", "prompt=do {task}", "encoders=lab/other", "fps=10", "stride=2"],
        *["cameras=wrist", "state=none", "instruction=wave", "swap_red_blue=true", "sources={clips: {stride: 4}}"],
    ],
)
def test_a_prepare_setting_that_ready_shards_were_not_made_with_is_refused(tmp_path, capsys, saved, word):
    name, _, value = word.partition("=")
    config = saved(f"extends: tiny\nprepare.{name}: {value}")
    common = [f"run.dir={tmp_path / 'run'}", "train.steps=1"]
    for words in (["run", str(SHARDS), f"prepare.{word}"], ["train", f"data.shards={SHARDS}", f"--config={config}"]):
        assert main([*words, *common]) == 1
        assert f"another prepare.{name}," in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_the_settings_that_made_the_shards_are_sound_beside_them(tmp_path, saved):
    made_with = {"tile_height": 32, "tile_width": 32, "stride": 16, "cameras": ["front", "wrist"], "fps": 30}
    made_with |= {"skip_broken": True, "sources": {"/data/clips": {"instruction": "flicker"}}}
    config = saved(json.dumps({"extends": "tiny", "prepare": made_with}))
    assert main(["plan", f"--config={config}", f"data.shards={SHARDS}"]) == 0
    # A job's own file lists every setting, and among them the preset's 128 pixels.
    assert main(["plan", f"--config={saved(load_settings('tiny').model_dump_json())}", f"data.shards={SHARDS}"]) == 0


def test_a_second_stop_signal_does_not_interrupt_the_handler_of_the_first():
    """Slurm and the job's launcher both signal a rank, whose handler takes a lock."""
    entries = []

    def handler():
        entries.append("in")
        if len(entries) == 1:
            signal.raise_signal(signal.SIGTERM)
        entries.append("out")

    with on_stop_signal(handler):
        signal.raise_signal(signal.SIGTERM)
        assert entries == ["in", "out"]
        signal.raise_signal(signal.SIGUSR2)
    assert entries == ["in", "out"] * 2
