"""What each job asks of Slurm, and what is said before it is queued. No Slurm is needed."""

import errno
import json
import os
import re
from pathlib import Path

import pytest
from support import DATA

from wamkit.configs.cluster import load_cluster
from wamkit.configs.errors import UserError
from wamkit.configs.settings import LaunchSettings, Settings
from wamkit.launchers.cli import main
from wamkit.launchers.local.placement import this_task
from wamkit.launchers.slurm import job
from wamkit.launchers.slurm.chain import Chain, Stage

TRAIN = ["train", f"data.shards={DATA / 'shards_v1'}", "--dry-run"]


@pytest.fixture
def cluster_file(tmp_path):
    def save(**values):
        (tmp_path / "cluster.yaml").write_text(json.dumps(values))
        return str(tmp_path / "cluster.yaml")

    return save


@pytest.fixture
def requests(cluster_file):
    def options_of(**values):
        """Of a job with one GPU, the training job and a CPU job."""
        chain = Chain(cluster := load_cluster(cluster_file(**values)), Settings())
        train = Stage("train", [[]], cluster.nodes, cluster.gpus, whole_nodes=True)
        chain.stages += [Stage("prepare", [[]], gpus=min(1, cluster.gpus)), train, Stage("export", [[]])]
        scripts = chain.script().split("#!/bin/bash")[1:]
        return [dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.MULTILINE)) for script in scripts]

    return options_of


@pytest.mark.parametrize(
    ("values", "option", "expected"),
    [
        ({"gpu_type": "h100"}, "gpus-per-node", ["h100:1", "h100:8", None]),
        ({"sbatch": {"gpus-per-node": "h100:8"}}, "gpus-per-node", ["h100:1", "h100:8", None]),
        ({"nodes": 2, "sbatch": {"gpus": "a100:16"}}, "gpus", ["a100:1", "a100:16", None]),
        ({"sbatch": {"gres": "tmp:5,gpu:h100:8"}}, "gres", ["gpu:h100:1,tmp:5", "gpu:h100:8,tmp:5", None]),
        ({"gpus": 1, "sbatch": {"gres": "gpu:h100"}}, "gres", ["gpu:h100:1", "gpu:h100:1", None]),
        ({"sbatch": {"gres": "lscratch:500"}}, "gres", ["lscratch:500", "lscratch:500", None]),
        ({"sbatch": {"gres": "lscratch:500"}}, "gpus-per-node", ["1", "8", None]),
        ({"sbatch": {"constraint": "h100"}}, "constraint", ["h100", "h100", None]),
        ({"gpus": 0, "sbatch": {"qos": "long"}}, "qos", ["long", "long", "long"]),
        ({"sbatch": {"qos": "gpu"}, "cpu_sbatch": {"qos": "cpu"}}, "qos", ["gpu", "gpu", "cpu"]),
        ({"account": "a@h100", "cpu_sbatch": {"account": "a@cpu"}}, "account", ["a@h100", "a@h100", "a@cpu"]),
        ({"sbatch": {"mem-per-cpu": "4G"}}, "mem-per-cpu", [None, "4G", None]),
        ({"sbatch": {"mem-per-cpu": "4G"}, "small_memory": None}, "mem-per-cpu", ["4G", "4G", "4G"]),
        ({"cpu_sbatch": {"mem-per-cpu": "4G"}}, "mem", ["48G", None, None]),
        ({"sbatch": {"exclusive": True}}, "exclusive", [None, "", None]),
        ({"sbatch": {"requeue": False}}, "no-requeue", ["", "", ""]),
        ({"sbatch": {"threads-per-core": 1}}, "threads-per-core", ["1", "1", "1"]),
        ({"sbatch": {"job_name": "mine"}}, "job-name", ["mine", "mine", "mine"]),
    ],
)
def test_each_job_asks_for_what_it_needs(requests, values, option, expected):
    assert [options.get(option) for options in requests(**values)] == expected


def test_defaults_of_the_shell_apply_where_the_file_is_silent(requests, monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "lab")
    monkeypatch.setenv("SBATCH_PARTITION", "debug")
    assert {(options["account"], options["partition"]) for options in requests(partition="gpu")} == {("lab", "gpu")}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"sbatch": {"gres": "gpu:h100:4"}}, "asks for 4 GPUs, but `gpus` is 8"),
        ({"sbatch": {"gres": "gpu:8", "gpus-per-node": 8}}, "GPUs twice"),
        ({"gpu_type": "a100", "sbatch": {"gres": "gpu:h100:8"}}, "gpu_type is a100"),
        ({"gpu_type": "a100", "gpus": 0}, "`gpus` is 0"),
        ({"memory": "1T", "sbatch": {"mem-per-cpu": "4G"}}, "only one of"),
        ({"cpu_sbatch": {"time": 5}}, "no more than warning_minutes"),
        ({"cpu_sbatch": {"nodes": 2}}, "nodes is set by wamkit"),
    ],
)
def test_options_that_contradict_each_other_are_refused(cluster_file, values, message):
    with pytest.raises(UserError, match=message):
        load_cluster(cluster_file(**values))


def test_training_on_cpus_does_not_take_gpus(cluster_file, tmp_path, capsys):
    assert main([*TRAIN, f"--cluster={cluster_file()}", f"run.dir={tmp_path}/r", "launch.device=cpu"]) == 1
    assert "the cluster file has gpus: 8" in capsys.readouterr().err


TEMPORARY = "aws_access_key_id = a\naws_secret_access_key = b\naws_session_token = c\n"


@pytest.mark.parametrize(
    ("environment", "credentials", "out", "named"),
    [
        ({"AWS_ACCESS_KEY_ID": "a", "AWS_SESSION_TOKEN": "c"}, "", "s3://wam/m", "AWS_SESSION_TOKEN"),
        ({"AWS_ACCESS_KEY_ID": "a", "AWS_SESSION_TOKEN": "c"}, "", "model", None),
        ({"AWS_ACCESS_KEY_ID": "a"}, f"[default]\n{TEMPORARY}", "s3://wam/m", None),
        ({}, f"[default]\n{TEMPORARY}", "s3://wam/m", "the profile default"),
        ({"AWS_PROFILE": "r"}, f"[r]\nrole_arn = x\nsource_profile = s\n[s]\n{TEMPORARY}", "s3://wam/m", "profile s"),
        ({"AWS_PROFILE": "p"}, f"[p]\ncredential_process = true\n[default]\n{TEMPORARY}", "s3://wam/m", None),
    ],
    ids=["environment", "no S3", "lasting keys first", "file", "role", "process"],
)
def test_keys_that_cannot_renew_are_named(
    cluster_file, tmp_path, monkeypatch, caplog, environment, credentials, out, named
):
    from wamkit.launchers.slurm.stages import send

    (tmp_path / "credentials").write_text(credentials)
    for name in [name for name in os.environ if re.search("^AWS_.*(KEY|TOKEN|PROFILE)", name)]:
        monkeypatch.delenv(name)
    files = {"AWS_SHARED_CREDENTIALS_FILE": tmp_path / "credentials", "AWS_CONFIG_FILE": tmp_path / "none"}
    for name, value in (environment | files).items():
        monkeypatch.setenv(name, str(value))
    chain = Chain(load_cluster(cluster_file()), Settings())
    chain.stages.append(Stage("export", [["export", f"--out={out}", "run"]]))
    send(chain, dry_run=True)
    assert named in caplog.text if named else not caplog.text


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,09],x", "gpu03"), ("a,b[1-2]", "a"), ("r[2,4]n[07-08]", "r2n07")]
)
def test_ranks_meet_on_the_first_node(monkeypatch, nodes, first):
    step = {"STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": "1(x2)", "PROCID": 1, "LOCALID": 0, "JOB_ID": 1, "STEP_ID": 0}
    for name, value in (step | {"STEP_NODELIST": nodes}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with this_task(LaunchSettings(device="cpu")) as task:
        assert task.rendezvous.startswith(f"tcp://{first}:")


def test_a_busy_controller_is_asked_again_and_a_silent_one_is_not_waited_for(tmp_path, monkeypatch):
    from wamkit.launchers.slurm import client as slurm_client

    busy_once = '[ -e "$0.asked" ] && echo done && exit; touch "$0.asked"; echo Socket timed out >&2; exit 1'
    for name, body in {"scontrol": busy_once, "squeue": "exec sleep 60"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm_client.call_with_retries.retry, "sleep", lambda _: None)
    assert slurm_client.call_with_retries("scontrol", "requeue", "1") == "done\n"
    with pytest.raises(UserError, match="timed out"):
        slurm_client.call("squeue", seconds=0.2)


def test_a_job_is_requeued_even_if_its_own_folder_is_on_the_disk_that_failed(tmp_path, monkeypatch):
    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    (tmp_path / "train.json").write_text(json.dumps(job.JobFile([[]], True, 10)._asdict()))
    for name, value in {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    start, requeued = job.SlurmJob(tmp_path / "train.json"), []
    with monkeypatch.context() as patch:
        patch.setattr(start, "_run_command", lambda: 75)
        patch.setattr(job.requeue, "requeue_job", lambda script: requeued.append(script) or 75)
        for name in ("touch", "stat", "write_text", "iterdir"):
            patch.setattr(Path, name, stale)
        status = start.run()
    assert (status, requeued) == (75, [tmp_path / "train.sh"])
