"""`import wamkit`, as a script or a notebook uses it."""

import ast
import inspect
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from made_models import make_model, make_spec
from scripted import scripted_server
from support import DATA

import wamkit
from wamkit import Callback, Interrupted, UserError, evaluate, export, load_settings, prepare, train
from wamkit.configs import extensions
from wamkit.launchers.cli import main
from wamkit.launchers.slurm.code_copy import copy_code


@pytest.fixture
def settings(small_run, tmp_path):
    return load_settings("tiny", [*small_run, "train.steps=3"]).replace({"run.dir": tmp_path / "run"})


def test_importing_wamkit_imports_no_library():
    code = "import sys, wamkit; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not modules & {"torch", "numpy", "pydantic", "fsspec", "importlib.metadata", "wamkit.configs"}


def test_every_name_is_documented_and_known_to_type_checkers():
    tree = ast.parse(Path(wamkit.__file__).read_text())
    typed = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    assert typed == set(wamkit.__all__)
    assert all(getattr(wamkit, name).__doc__ for name in wamkit.__all__)
    assert wamkit.__version__[0].isdigit()
    assert wamkit.Policy is wamkit.pipeline.Policy


@pytest.mark.parametrize("function", [load_settings, prepare, train, export, evaluate])
def test_a_docstring_gives_arguments_results_and_errors(function):
    for heading in [*inspect.signature(function).parameters, "Returns", "Raises"]:
        assert f"{heading}:" in function.__doc__


def test_the_same_settings_prepare_train_and_export_from_another_thread(settings, tmp_path):
    sizes = {"prepare.tile_height": 32, "prepare.tile_width": 32, "prepare.cameras": ["wrist"], "prepare.stride": 2}
    settings = settings.replace(sizes | {"data.shards": tmp_path / "shards"})
    with ThreadPoolExecutor(1) as thread:
        prepared = thread.submit(prepare, DATA / "colours_v30", tmp_path / "shards", settings).result()
        run = thread.submit(train, settings).result()
    assert (prepared.version, prepared.windows) == (1, len(wamkit.Dataset(prepared.url)))
    assert [line["step"] for line in run.metrics] == [1, 2, 3] and "held-out" in run.summary
    assert len(wamkit.Policy.from_pretrained(export(run.run_dir, tmp_path / "model")).cameras) == 1
    with pytest.raises(UserError, match=r"prepared with another prepare\.stride"):
        train(settings.replace({"prepare.stride": 1}))


class StopsItself(Callback):
    def on_step(self, step, metrics):
        if step == 1:
            signal.raise_signal(signal.SIGTERM)


def test_a_stopped_run_raises_and_the_same_call_goes_on(settings):
    with pytest.raises(UserError, match=r"data\.shards"):
        train(settings.replace({"data.shards": None}))
    environment = dict(os.environ)
    settings = settings.replace({"train.callbacks": [f"{__name__}:StopsItself"]})
    with pytest.raises(Interrupted, match="goes on after step 2"):
        train(settings)
    assert [line["step"] for line in train(settings).metrics] == [1, 2, 3]
    assert os.environ.get("GLOO_SOCKET_IFNAME") == environment.get("GLOO_SOCKET_IFNAME")


class FailsAtTheEnd(Callback):
    def on_checkpoint(self, step, url):
        raise OSError("no upload")


def test_a_callback_that_fails_on_the_last_checkpoint_is_not_promised_another_try(settings):
    with pytest.raises(UserError, match="No callback runs for a finished run"):
        train(settings.replace({"train.callbacks": [f"{__name__}:FailsAtTheEnd"]}))


@pytest.mark.parametrize("words", ["study {0}/study.json --out={0}", "plan --cluster={0}/cluster.yaml"])
def test_a_downloaded_study_or_cluster_file_is_refused_unread(words, capsys):
    assert main(words.format("http://127.0.0.1:9/lab").split()) == 1
    assert "copy" in capsys.readouterr().err


def test_a_script_without_a_main_guard_runs_once_although_workers_start(tmp_path):
    model = make_model(tmp_path, make_spec(["front"], action_dim=1, state_dim=1))
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, wamkit\n"
        "open('started', 'a').write('once')\n"
        "print(wamkit.evaluate(sys.argv[1], 'scripted:Line', out='out', trials=1, tasks=['walk'])['episodes'])\n"
    )
    paths = os.pathsep.join(filter(None, [str(DATA.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, script, model]
    assert subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}) == b"1\n"
    assert (tmp_path / "started").read_text() == "once"


def test_crashed_episodes_raise_and_keep_the_other_results(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTS", "raises")
    with scripted_server(lambda _: np.ones((32, 1))) as url, pytest.raises(UserError, match="crashed") as raised:
        evaluate(url, "scripted:Line", out=tmp_path, tasks=["walk", "raises"], trials=1, workers=1)
    assert (raised.value.results["successes"], raised.value.results["crashed"]) == (1, 1)


class Typo(wamkit.FlowLoss):
    def loss(self, batch, output):
        return {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train("tiny"), "load_settings"),
        (lambda: prepare("sample", "out", {"prepare.fps": 10}), "load_settings"),
        (lambda: prepare([], "out"), "at least one source"),
        (lambda: export("run", "out", precision="fp16"), "fp32 or bf16"),
        (lambda: evaluate("model", out="out", trails=3), "did you mean trials"),
        (lambda: evaluate(object(), out="out"), "path or URL"),
        (lambda: evaluate("model", "metawrld", out="out"), "did you mean metaworld"),
        (lambda: evaluate("model", "lab:Bench", out="out"), "cannot be imported"),
        (lambda: evaluate("model", "lab.py:Bench", out="out"), "no path or .py"),
        (lambda: evaluate("model", "scripted:Lime", out="out"), "did you mean Line"),
        (
            lambda: train(load_settings("tiny", ["run.dir=r", f"train.objective={__name__}:Typo"])),
            "did you mean losses",
        ),
        (lambda: evaluate("model", "lab/bench.py:Bench", out="out"), "module:Name"),
        (lambda: evaluate("model", "__main__:Bench", out="out"), "move the class to a module"),
        (lambda: evaluate("model", "os:getcwd", out="out"), "subclass of wamkit.Benchmark"),
        (lambda: evaluate("model", "wamkit:Benchmark", out="out"), "must define open and scenes"),
    ],
)
def test_a_wrong_argument_is_named_and_leaves_nothing(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        call()
    assert not list(tmp_path.iterdir())


def test_a_jobs_copy_of_a_package_has_its_code_but_not_its_secrets_or_datasets(tmp_path, monkeypatch):
    package = tmp_path / "lab_package"
    files = {"__init__.py": "from wamkit import Callback as Mine", "a/b.py": "", "gains.yaml": "k: 1", ".env": "secret"}
    for name, text in (files | {"weights.bin": "0" * (2 << 20), "demos/0.txt": ""}).items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(extensions, "loaded", set())
    extensions.ExtensionPoint("wamkit.callbacks", Callback).load("lab_package:Mine", "train.callbacks")
    copy_code(package / "jobs/1/code")  # even inside the package itself
    links = {path.name: path.is_symlink() for path in (package / "jobs/1/code/lab_package").iterdir()}
    copied, linked = ["__init__.py", "a", "gains.yaml"], ["weights.bin", "demos", "jobs"]
    assert links == dict.fromkeys(copied, False) | dict.fromkeys(linked, True)
