"""Tensor files, committing, pruning, the run's lock, and metrics."""

import json
import time

import pytest
import torch
from made_models import make_run
from safetensors.torch import load_file

from wamkit.checkpoints import cleanup, lock, store
from wamkit.checkpoints.lock import RunLock
from wamkit.checkpoints.tensors import TensorFiles, write_tensors
from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.pipeline.training.metrics import MetricsFile, read_metrics

TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(5, dtype=torch.bfloat16)}


@pytest.fixture(params=["disk", "s3"])
def url(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "run [1]")


def test_tensors_come_back_and_damage_is_named(url):
    file = f"{url}/t.safetensors"
    write_tensors(file, TENSORS)
    torch.testing.assert_close(dict(TensorFiles([file])), TENSORS)
    content = storage.read_bytes(file)
    for damaged, message in [(content[:-1] + b"x", "is damaged"), (content[:-1], "cut short"), (b"abc", "header")]:
        storage.write_bytes(file, damaged)
        with pytest.raises(UserError, match=rf"t\.safetensors.*{message}"):
            dict(TensorFiles([file]))


def test_the_files_are_ordinary_safetensors(tmp_path):
    write_tensors(str(tmp_path / "t"), TENSORS)
    torch.testing.assert_close(load_file(tmp_path / "t"), TENSORS)


def steps_with_files(url):
    fs, path = storage.locate(f"{url}/checkpoints")
    return {int(file.split("/")[-2][5:]) for file in fs.find(path)}


def test_only_committed_checkpoints_count_and_the_last_good_one_is_never_removed(url):
    for step in (1, 2, 3, 4, 5):
        make_run(url, step=step)
    for step in (3, 5):
        storage.remove(f"{store.checkpoint_url(url, step)}/manifest.json")
    store.write_run(url, store.read_run(url), saved_step=4)
    assert store.latest_checkpoint(url).manifest.progress.step == 4
    cleanup.prune(url, keep=2)
    assert steps_with_files(url) == {2, 4, 5}
    cleanup.prune(url, keep=1)
    cleanup.discard_unfinished(url)
    assert steps_with_files(url) == {4}
    assert len(dict(store.find_checkpoint(url).tensors())) > 50


def test_a_newer_format_is_refused(tmp_path):
    make_run(tmp_path)
    manifest = tmp_path / "checkpoints/step-00000003/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="upgrade wamkit"):
        store.latest_checkpoint(str(tmp_path))


def on_another_host(url):
    held = RunLock(url)
    held._own = held._own._replace(host="elsewhere", pid_space="another")
    return held


def test_a_live_job_on_another_host_keeps_the_lock_and_a_dead_one_does_not(url, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)
    with on_another_host(url), pytest.raises(UserError, match=r"in use by process .* on elsewhere"):
        RunLock(url).refuse_if_held()
    assert not storage.exists(f"{url}/lock.json")

    monkeypatch.setattr(lock, "SILENT_SECONDS", 0.3)
    silent = on_another_host(url)
    silent._write()
    with RunLock(url), pytest.raises(UserError, match="taken over"):
        silent.confirm()


def test_a_requeued_job_takes_over_from_itself_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    on_another_host(str(tmp_path))._write()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with RunLock(str(tmp_path)):
        assert storage.read_json(str(tmp_path / "lock.json"))["restarts"] == 1


def test_metrics_keep_each_step_once_after_a_kill(url):
    storage.write_bytes(f"{url}/metrics.jsonl", b'{"step": 1}\n{"step": 2}\n{"step": 3}\n\0\0\n{"ste')
    metrics = MetricsFile(url, step=2)
    metrics.append({"step": 3, "loss": float("nan")})
    metrics.close()
    assert read_metrics(url) == [{"step": 1}, {"step": 2}, {"step": 3, "loss": None}]
