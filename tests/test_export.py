"""Model folders and the released format, out and in."""

import json
import re

import pytest
import torch
from made_models import make_model, make_run, make_spec, random_weights
from safetensors.torch import load_file
from support import DATA

from wamkit.checkpoints import folder_writer
from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.folder import describe_model, read_model
from wamkit.configs.errors import UserError
from wamkit.configs.model import WAN
from wamkit.launchers.cli import main
from wamkit.pipeline import Policy
from wamkit.pipeline.model.batch import Conditions, pack_text
from wamkit.pipeline.model.sampler import sample

ORACLE = DATA / "oracle"
ORACLE_SETTINGS = ["model.head_dim=32", "model.action_shift=2", "prepare.text_len=16", "prepare.encoders=tiny"]


def assert_same(got, want):
    assert set(got) == set(want)
    for name in want:
        assert got[name].dtype == want[name].dtype and torch.equal(got[name], want[name]), name


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.fixture
def wam(capsys):
    def run(*words, status=0):
        found = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def stats(tmp_path):
    def part(size):
        rows = {"min": -1.0, "max": 1.0, "mean": 0.25, "std": 0.5, "q01": -0.9}
        return {"default": {f"global_{name}": [value] * size for name, value in rows.items()}}

    (tmp_path / "stats.json").write_text(json.dumps({"action": part(7), "state": part(8), "num_episodes": 3}))
    return tmp_path / "stats.json"


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_export_casts_to_the_precision_of_training(tmp_path, monkeypatch, precision, dtype):
    monkeypatch.setattr(folder_writer, "FILE_BYTES", 50_000)
    weights = make_run(tmp_path / "run", overrides=[f"train.precision={precision}"])
    export_model(str(tmp_path / "run"), str(tmp_path / "model"))
    files = list((tmp_path / "model").glob("model*.safetensors"))
    assert len(files) > 2
    got = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert_same(got, {name: tensor.to(dtype) for name, tensor in weights.items()})
    assert describe_model(str(tmp_path / "model"))["parameters"] == sum(map(torch.numel, weights.values()))


def test_a_folder_from_a_bucket_names_no_bucket_or_path(s3, tmp_path):
    private = ["data.shards=s3://secret/shards", "data.statistics=/secret/s.json", "model.init=secret/model"]
    private += ["prepare.encoders=/secret/wan", "data.cache_dir=/secret", "wandb.entity=secret", "wandb.mode=disabled"]
    weights = make_run(f"{s3}/secret", overrides=private, metrics=True)
    export_model(f"{s3}/secret", f"{s3}/model")
    assert_same(read_model(f"{s3}/model").tensors(), weights)
    export_model(f"{s3}/secret", str(tmp_path))
    assert not [name for name, data in contents(tmp_path).items() if b"secret" in data or b"s3:" in data]


def test_only_the_same_run_replaces_a_folder(tmp_path, wam):
    run, model = tmp_path / "run", make_model(tmp_path)
    (model / "results.json").write_text("{}")
    later = make_run(run, step=5)
    wam("export", run, "--out", model)
    assert_same(read_model(model).tensors(), later)
    assert len(list(model.glob("model*"))) == 1 and (model / "results.json").exists()
    wam("export", run, "--out", model, "--step", 3)
    assert read_model(model).config.origin.step == 3

    make_run(tmp_path / "other", run_id="b")
    before = contents(model)
    assert "holds another model" in wam("export", tmp_path / "other", "--out", model, status=1)
    assert "itself" in wam("export", model, "--out", model, "--precision", "bf16", status=1)
    assert contents(model) == before
    for name in ("README.md", "config.json", "model.safetensors"):
        (mine := tmp_path / f"with {name}").mkdir()
        (mine / name).write_text("mine")
        wam("export", run, "--out", mine, status=1)
        wam("export", run, "--out", mine / name, status=1)
        wam("export", run, "--out", mine, "--format", "pt", status=1)
        wam("export", run, "--out", mine / name, "--format", "pt", status=1)
        assert contents(mine) == {name: b"mine"}


def test_an_edited_card_is_never_lost(tmp_path, wam):
    run, model = tmp_path / "run", make_model(tmp_path, metrics=True)
    make_run(run, step=5)
    wam("export", run, "--out", model)
    assert not list(model.glob("README-*"))
    (model / "README.md").write_text("license: ours")
    wam("export", run, "--out", model)
    assert (model / "README.md").read_text() == "license: ours"
    wam("export", run, "--out", model, "--step", 3)
    assert [file.read_text() for file in model.glob("README-*")] == ["license: ours"]
    assert "| Step of these weights | 3 |" in (model / "README.md").read_text()


def test_the_advice_for_a_pt_file_holds_in_another_folder(tmp_path, monkeypatch, wam):
    monkeypatch.chdir(make_model(tmp_path).parent)
    advice = wam("export", "model", "--format", "pt", "--out", "pt")
    assert f"ckpt={tmp_path}/pt/model.pt" in advice and "RoboTwin script ignores model.*" in advice


def test_a_failed_export_leaves_the_old_model_or_none_and_can_be_repeated(tmp_path, monkeypatch, wam):
    model, run, write = make_model(tmp_path), tmp_path / "run", folder_writer.write_tensors
    old = dict(read_model(model).tensors())
    later = make_run(run, step=5)

    def write_badly(url, tensors):
        write(url, tensors)
        with open(url, "r+b") as file:  # noqa: PTH123
            file.seek(-4, 2)
            file.write(b"oops")

    with monkeypatch.context() as patch:
        patch.setattr(folder_writer, "write_tensors", write_badly)
        for out in (model, tmp_path / "new"):
            assert "is damaged" in wam("export", run, "--out", out, status=1)
    assert_same(read_model(model).tensors(), old)
    with pytest.raises(UserError, match="is not a model folder"):
        read_model(tmp_path / "new")
    wam("export", run, "--out", tmp_path / "new")
    assert_same(read_model(tmp_path / "new").tensors(), later)


def test_weights_that_are_not_finite_are_not_exported(tmp_path, wam):
    weights = random_weights(make_spec())
    weights["proprio_encoder.bias"][3] = torch.nan
    make_run(tmp_path / "run", weights=weights)
    assert "proprio_encoder.bias has values" in wam("export", tmp_path / "run", "--out", tmp_path / "m", status=1)


def test_mistyped_paths_and_foreign_manifests_are_named(tmp_path, monkeypatch):
    model = make_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    for path in ("modle", "run/modle", "runs/tiny/model", "./runs/x", str(tmp_path / "x")):
        with pytest.raises(UserError, match=f"^{re.escape(path)} does not exist"):
            read_model(path)
    config = json.loads((model / "config.json").read_text())
    for change, message in [({"files": ["../run/a.safetensors"]}, "files"), ({"format_version": 9}, "upgrade wamkit")]:
        (model / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=message):
            read_model(model)


def test_the_card_has_metadata_a_plot_and_a_snippet_that_runs(tmp_path, monkeypatch):
    from huggingface_hub import ModelCard

    spec = make_spec(cameras=['odd "{name}" | 前'])
    model = make_model(tmp_path, spec, overrides=[f"model.init={WAN}"], metrics=True)
    card = ModelCard((model / "README.md").read_text())
    assert (card.data.pipeline_tag, card.data.base_model, card.data.license) == ("robotics", WAN, "apache-2.0")
    assert all(part in card.text for part in ("9 windows", "| train.lr | 0.003 |", "action_mse | 0.3333", "(loss.png)"))
    assert (model / "loss.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.chdir(model)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names := {})
    assert names["actions"].shape == (32, 7)


@pytest.mark.parametrize("paradigm", ["simple", "latent", "explicit"])
def test_the_oracle_goes_in_and_out_unchanged_and_acts_as_it_should(tmp_path, wam, stats, paradigm):
    settings = ["--config", "simplewam-libero", *ORACLE_SETTINGS, f"model.paradigm={paradigm}"]
    settings.append("model.round_times=false")  # The oracle was computed in float32.
    wam("import", ORACLE / "checkpoint.pt", "--stats", stats, "--out", tmp_path / "model", *settings)
    advice = wam("export", tmp_path / "model", "--format", "pt", "--out", tmp_path / "pt")
    got, want = (torch.load(path, weights_only=True) for path in (tmp_path / "pt/model.pt", ORACLE / "checkpoint.pt"))
    assert got.keys() == want.keys() and got["torch_dtype"] == "torch.bfloat16"
    assert_same(got["mot"], want["mot"])
    assert_same(got["proprio_encoder"], want["proprio_encoder"])
    assert "model.action_scheduler.infer_shift=2.0" in advice
    assert ("LeapLabTHU/Simple-WAM" in advice and "sample it wrongly" in advice) == (paradigm == "simple")
    assert ("_uncond_" in advice) == (paradigm == "latent")

    files = ["--stats", tmp_path / "pt/dataset_stats.json", "--config", tmp_path / "pt/wamkit.yaml"]
    wam("import", tmp_path / "pt/model.pt", *files, "--out", tmp_path / "again")
    assert read_model(tmp_path / "again").config == read_model(tmp_path / "model").config

    # The oracle starts from latents and text embeddings, so it enters behind the policy's encoders.
    model, given = (
        Policy.from_pretrained(tmp_path / "model", precision="fp32").model,
        load_file(ORACLE / "inputs.safetensors"),
    )
    texts = [text[:length] for text, length in zip(given["text"], given["text_length"], strict=True)]
    has_state, robot = torch.ones(len(texts), dtype=bool), torch.zeros(len(texts)).long()
    conditions = Conditions(*pack_text(texts, range(len(texts)), 16), given["state"], has_state, robot)
    result = sample(
        model, given["latents"][:, :, :1], conditions, given["video_noise"][:, :, 1:], given["action_noise"]
    )
    expected = load_file(ORACLE / "expected.safetensors")[f"sample.{paradigm}.actions"]
    assert (result.actions - expected).norm() <= 2e-5 * expected.norm()


def test_a_run_without_a_state_goes_through_pt_in_a_bucket(s3, tmp_path, wam):
    weights = make_run(f"{s3}/run", make_spec(state_dim=0))
    wam("export", f"{s3}/run", "--format", "pt", "--out", f"{s3}/pt")
    files = ["--stats", f"{s3}/pt/dataset_stats.json", "--config", f"{s3}/pt/wamkit.yaml"]
    wam("import", f"{s3}/pt/model.pt", *files, "--out", tmp_path / "model")
    assert_same(read_model(tmp_path / "model").tensors(), weights)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ([], ["--config"]),
        (["--config", "libero"], ["model.paradigm", "model.video_shift", "model.action_shift", "prepare.fps"]),
        (["--config", "tiny"], ["data.normalization", "prepare.cameras"]),
        (["--config", "fastwam-robotwin"], ["model.action_shift"]),
        (["--config", "simplewam-robotwin"], ["model.head_dim"]),
        (["--config", "simplewam-libero", "model.head_dim=48"], ["divides 128"]),
    ],
)
def test_import_guesses_nothing(tmp_path, wam, stats, settings, named):
    message = wam("import", ORACLE / "checkpoint.pt", "--stats", stats, "--out", tmp_path / "m", *settings, status=1)
    assert all(key in message for key in named) and not (tmp_path / "m").exists()


def test_following_the_messages_of_import_works(tmp_path, wam, stats, capsys):
    command = ["import", ORACLE / "checkpoint.pt", "--stats", stats, "--out", tmp_path / "m"]
    values = {"paradigm": "latent", "normalization": "minmax", "cameras": "left,right"}
    keys = re.findall(r"\n  (?:\S+ or )?(\w+)\.(\w+): ", wam(*command, status=1))
    (tmp_path / "a.yaml").write_text("".join(f"{part}.{key}: {values.get(key, 5)}\n" for part, key in keys))
    command += ["--config", tmp_path / "a.yaml"]
    assert "add model.head_dim=N" in wam(*command, status=1)
    assert main([*map(str, command), "model.head_dim=32"]) == 0
    assert "cannot act: it reads text of width 20, and prepare.encoders gives 4096" in capsys.readouterr().err
    assert describe_model(str(tmp_path / "m"))["cameras"] == ["left", "right"]


class Unsafe:
    def __reduce__(self):
        return print, ("code ran",)


def test_import_is_strict(tmp_path, wam, stats):
    def refusal(content):
        file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
        return wam("import", file, "--stats", stats, "--out", tmp_path / "m", *settings, status=1)

    file, settings = tmp_path / "bad.pt", ["--config", "simplewam-libero", *ORACLE_SETTINGS]
    whole = torch.load(ORACLE / "checkpoint.pt", weights_only=True)
    gone, adapter = (
        "mixtures.video.blocks.1.ffn.2.bias",
        {"mixtures.video.blocks.0.ffn.0.lora_A.weight": torch.ones(2, 2)},
    )
    message = refusal(whole | {"mot": {name: item for name, item in whole["mot"].items() if name != gone} | adapter})
    assert f"1 missing: {gone}" in message and "1 extra: mixtures.video.blocks.0.ffn.0.lora_A" in message
    assert "an adapter" in refusal(whole | {"mot": adapter})
    assert "give the statistics released beside it" in refusal({"mot": whole["mot"]})
    assert "no `mot` entry" in refusal({"dit": whole["mot"]})
    assert "cannot be loaded safely" in refusal(whole | {"step": Unsafe()})
    for cut in (0, 100, 50_000):
        assert "is damaged" in refusal((ORACLE / "checkpoint.pt").read_bytes()[:cut])
    assert not (tmp_path / "m").exists()
