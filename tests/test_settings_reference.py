"""`wam settings`, and the page that it writes."""

import subprocess
import sys
from pathlib import Path

import pytest

from wamkit.configs import reference
from wamkit.configs.files import preset_files
from wamkit.configs.keys import KEYS
from wamkit.configs.load import load_settings
from wamkit.launchers.cli import main


@pytest.fixture
def show(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    def show(*words, status=0):
        assert main(["settings", *words]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return show


def test_the_page_is_up_to_date(show):
    page = Path(__file__).parents[1] / "docs/settings.md"
    assert page.read_text("utf-8") == show("--markdown"), "run `wam settings --markdown > docs/settings.md`"


def test_every_setting_and_preset_is_described_in_sentences():
    entries = reference.run_entries()
    assert [entry.key for entry in entries] == KEYS
    for topic in reference.OTHER_SETTINGS:
        entries += reference.other_entries(topic)
    texts = {entry.key + entry.description: entry.description for entry in entries}
    texts |= reference.preset_summaries() | {
        f"study {name}": text for name, text in reference.study_summaries().items()
    }
    for name, text in texts.items():
        # A bar would break the page's table, and a percent sign would break argparse's help.
        assert text[:1].isupper() and text.endswith(".") and not set(text) & set("|%"), name


def test_a_prefix_shows_types_defaults_and_presets(show):
    text = show("train.precision", "model.lora")
    assert "train.precision (fp32, bf16 or fp8; default: bf16)" in text
    assert "Presets: fp32 in distill-tiny, tiny" in text
    assert "model.lora_alpha (number, or null; default: null)" in text and "train.lr" not in text
    assert "uses the `tiny` preset" in text


@pytest.mark.parametrize("preset", ["tiny", "robotwin-heldout"])
def test_the_values_that_it_shows_are_a_file_that_gives_them(show, tmp_path, preset):
    words = ["train.lr=2e-5", "run.dir=007", "prepare.instruction=true"]
    (tmp_path / "shown.yaml").write_text(show("--config", preset, *words), "utf-8")
    assert load_settings(tmp_path / "shown.yaml") == load_settings(preset, words)


def test_overrides_without_a_config_go_on_top_of_tiny(show):
    assert show("train.lr", "run.seed=1") == "train.lr: 0.003  # default: 0.0001\n"


def test_the_other_topics_are_listed(show):
    listed = {line.split()[0] for line in show("presets").splitlines() if line}
    assert listed >= preset_files().keys()
    assert "gpus (integer; default: 8)" in show("cluster")
    assert "ablations.video_steps" in show("study") and "--max-steps" in show("eval")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "did you mean train?"),
        (["train.stpes"], "did you mean train.steps?"),
        (["lr"], "did you mean train.lr?"),
        (["preset"], "did you mean presets?"),
        (["data.delta_actions"], "data.zero_pad_actions"),
        (["cluster", "--config", "tiny"], "alone"),
        (["train", "--markdown"], "takes nothing else"),
    ],
)
def test_a_mistake_is_named(show, words, message):
    assert message in show(*words, status=1)


def test_it_does_not_wait_for_torch():
    program = "import sys; from wamkit.launchers.cli import main; main(['settings']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
