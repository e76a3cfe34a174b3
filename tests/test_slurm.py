"""Jobs on a real two-node Slurm, reading from and writing to a real S3 server."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import psutil
import pytest
from flaky_store import UNAVAILABLE, flaky_store
from made_models import make_model, make_spec
from made_studies import small_study
from ranks import assert_same_bits
from servers import cancel_jobs, run_slurm, slurm, wait_for
from slow_store import slow_store
from support import DATA, WAM, install_reach, wam

from wamkit.checkpoints import store
from wamkit.checkpoints.folder import read_model
from wamkit.configs.cluster import load_cluster
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.launchers.slurm.chain import Chain, Stage
from wamkit.pipeline.training.metrics import read_metrics

SIZES = ["prepare.tile_height=32", "prepare.tile_width=32", "prepare.text_len=12"]
UNLIKE = "prepare.sources={colours_v21: {swap_red_blue: true}}"  # Otherwise both sets hold the same episodes.


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_slurm(tmp_path_factory.mktemp("slurm")):
        yield


@pytest.fixture(autouse=True)
def empty_queue(cluster):
    yield
    cancel_jobs()


def cluster_file(folder, *setup, **values):
    lines = ["export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1", *setup]
    content = {"partition": "main", "nodes": 2, "gpus": 0, "cpus": 2, "time": "30:00", "setup": lines}
    (folder / "cluster.yaml").write_text(json.dumps(content | {"jobs_dir": str(folder / "my jobs")} | values))
    return f"--cluster={folder / 'cluster.yaml'}"


def queue(*words, **options):
    """Each stage's job id and log."""
    found = re.findall(r"^(\w+): job (\d+), log (.*)$", wam(*words, **options).stdout, re.MULTILINE)
    return {name: (job, Path(log)) for name, job, log in found}


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]


def wait_until_ended(job, log):
    wait_for(lambda: field(job, "JobState") not in ("PENDING", "RUNNING", "COMPLETING"), 400, log)
    return field(job, "JobState")


@pytest.fixture(scope="module")
def settings(small_run, s3_server, small_shards):
    fsspec.filesystem("s3").put(f"{small_shards}/", "wam/slurm/shards/", recursive=True)
    more = ["train.steps=25", "checkpoint.every=5", "checkpoint.keep=99", "model.layers=1"]
    return [*small_run, "data.shards=s3://wam/slurm/shards", *more]


@pytest.fixture(scope="module")
def left_alone(cluster, settings):
    """Inside an `srun` of the user's own."""
    run_dir = "s3://wam/slurm/alone"
    environment = "--export=ALL,MASTER_ADDR=127.0.0.1,GLOO_SOCKET_IFNAME=lo,OMP_NUM_THREADS=1"
    srun = ["srun", "-N2", "-c2", environment]
    done = subprocess.run([*srun, *WAM, "train", *settings, f"run.dir={run_dir}"], timeout=400)
    assert done.returncode == 0
    return run_dir


@pytest.fixture
def gated(tmp_path, s3_server):
    """A cluster whose jobs can be held at a checkpoint, so that a signal finds them at a known step."""
    with slow_store(s3_server) as (endpoint, gate):
        yield cluster_file(tmp_path, f"export AWS_ENDPOINT_URL={endpoint}"), gate


def test_a_job_preempted_twice_ends_as_one_left_alone(s3, gated, settings, left_alone):
    cluster, gate = gated
    gate.hold(5)
    job, log = queue("train", cluster, *settings, f"run.dir={s3}")["train"]
    for restarts in (1, 2):
        assert gate.reached.wait(300), log.read_text()
        slurm("sbatch", "-p", "urgent", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "true")
        wait_for(lambda count=restarts: log.read_text().count("Asked to stop") == count, what=log)
        gate.open()
        gate.hold(15 * (restarts == 1))
        wait_for(lambda count=restarts: field(job, "Restarts") == str(count), what=log)
    assert wait_until_ended(job, log) == "COMPLETED", log.read_text()
    assert log.read_text().count("Stopped.") == log.read_text().count("Resuming after step") == 2
    assert_same_bits(s3, left_alone)


@pytest.mark.slow
@pytest.mark.parametrize(("away", "patience"), [(8, 1), (60, 300)])
def test_a_job_whose_store_is_away_during_a_save_ends_as_one_left_alone(
    away, patience, tmp_path, s3, s3_server, settings, left_alone
):
    """It waits if it can. If its patience runs out first, it is requeued."""
    began = []

    def refuse(request):
        if not began and request.command == "PUT" and "step-00000010/exp_avg_sq" in request.path:
            began.append(time.monotonic())
        return UNAVAILABLE if began and time.monotonic() < began[0] + away else None

    with flaky_store(s3_server) as proxy:
        proxy.refuse = refuse
        setup = [f"export AWS_ENDPOINT_URL={proxy.url}"]
        setup += [f"export WAM_STORE_PATIENCE={patience} AWS_MAX_ATTEMPTS=1"] * (patience < away)
        job, log = queue("train", cluster_file(tmp_path, *setup), *settings, f"run.dir={s3}")["train"]
        assert wait_until_ended(job, log) == "COMPLETED", log.read_text()
    assert began and (field(job, "Restarts") == "0") == (patience > away)
    assert_same_bits(s3, left_alone)


@pytest.mark.slow
def test_a_save_too_slow_for_the_time_limit_loses_nothing(s3, gated, settings, left_alone):
    cluster, gate = gated
    gate.hold(10)
    job, log = queue("train", cluster, *settings, f"run.dir={s3}")["train"]
    assert gate.reached.wait(300), log.read_text()
    slurm("scancel", "--signal=USR2", job)  # the warning before a time limit
    slurm("scontrol", "update", f"JobId={job}", "EndTime=now+18")
    wait_for(lambda: field(job, "Restarts") == "1" and field(job, "JobState") != "COMPLETING", what=log)
    assert store.committed_steps(s3) == [5]
    assert storage.list_names(store.checkpoint_url(s3, 10)), "the save had begun"
    gate.step = None
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    assert wait_until_ended(job, log) == "COMPLETED", log.read_text()
    assert "cannot finish in time" in log.read_text()
    assert "Resuming after step 5." in log.read_text()
    assert_same_bits(s3, left_alone)


def test_a_cancelled_job_stays_cancelled_and_a_second_one_is_refused(tmp_path, settings):
    words = ["train", cluster_file(tmp_path, nodes=1), *settings, f"run.dir={tmp_path / 'run'}", "train.steps=100000"]
    job, log = queue(*words)["train"]
    wait_for(lambda: store.committed_steps(str(tmp_path / "run")), 300, log)
    assert f"in use by Slurm job {job}" in wam(*words, status=1).stderr
    slurm("scancel", job)
    assert wait_until_ended(job, log) == "CANCELLED"
    assert field(job, "Restarts") == "0"


@pytest.mark.slow
def test_a_job_that_fails_on_another_node_is_not_requeued(tmp_path, settings):
    job, log = queue("train", cluster_file(tmp_path), *settings, f"run.dir={tmp_path}/r", "train.steps=99999")["train"]
    wait_for(lambda: read_metrics(f"{tmp_path}/r"), 300, log)
    first = psutil.Process(storage.read_json(f"{tmp_path}/r/lock.json")["pid"])
    (second,) = [
        process
        for process in psutil.process_iter(["cmdline"])
        if process.info["cmdline"] == first.cmdline() and process.pid != first.pid
    ]
    first.suspend()  # so that srun's signal reaches it before it notices the loss
    second.kill()
    assert wait_until_ended(job, log) == "FAILED"
    assert field(job, "Restarts") == "0"


def test_a_chain_prepares_trains_and_exports_from_its_own_copy_of_the_code(tmp_path, s3, small_run):
    config = tmp_path / "mine.yaml"
    config.write_text("extends: tiny\ntrain: {steps: 2}\n")
    model = tmp_path / "model; $(touch x) 'a'"
    words = [word for word in small_run if not word.startswith("data.shards")]
    jobs = queue(
        *["run", cluster_file(tmp_path, prepare_jobs=2, sbatch={"hold": True}), f"--config={config}", f"--out={model}"],
        *[DATA / "colours_v30", DATA / "colours_v21", *words, *SIZES, UNLIKE, f"run.dir={s3}"],
    )
    assert list(jobs) == ["prepare", "commit", "train", "export"]
    config.write_text("train: {steps: 3}\n")
    (copy,) = (tmp_path / "my jobs").glob("*/code/wamkit/launchers/__init__.py")
    copy.write_text("print('the copy runs')")
    slurm("scontrol", "release", ",".join(job for job, _ in jobs.values()))
    assert wait_until_ended(*jobs["export"]) == "COMPLETED", [log.read_text() for _, log in jobs.values()]
    assert read_model(model).config.origin.step == 2
    assert "the copy runs" in jobs["train"][1].read_text()

    # The array's two tasks made the very shards that one process makes.
    assert len(list((tmp_path / "my jobs").glob(f"*/{jobs['prepare'][0]}_?_0_log.out"))) == 2
    wam("prepare", DATA / "colours_v30", DATA / "colours_v21", *SIZES, UNLIKE, f"--out={tmp_path / 'one'}")
    stored = fsspec.get_mapper(f"{s3}/shards")
    assert dict(stored) == dict(fsspec.get_mapper(str(tmp_path / "one")))


@pytest.mark.slow
def test_a_distillation_runs_on_two_nodes_and_is_exported(tmp_path, s3, left_alone):
    words = ["data.shards=s3://wam/slurm/shards", f"run.dir={s3}", "train.steps=2", "validation.windows=2"]
    jobs = queue("distill", left_alone, cluster_file(tmp_path), *words)
    assert list(jobs) == ["train", "export"]
    assert wait_until_ended(*jobs["export"]) == "COMPLETED", [log.read_text() for _, log in jobs.values()]
    assert read_model(f"{s3}/model").config.origin.teacher.weights_hash == read_model(left_alone).config.weights_hash
    assert b"wam/slurm" not in storage.read_bytes(f"{s3}/model/config.json")


@pytest.mark.slow
def test_extensions_reach_every_job_as_they_were_when_it_was_queued(tmp_path):
    """An installed package, and a module in the working directory with a module that it imports."""
    here = {"env": install_reach(tmp_path), "cwd": tmp_path}
    (tmp_path / "wording.py").write_text("TEXT = open(__file__.replace('.py', '.txt')).read()")
    (tmp_path / "wording.txt").write_text("the hook ran")
    hook = "import wamkit, wording\nclass Say(wamkit.Callback):\n  def on_start(self): print(wording.TEXT)"
    (tmp_path / "hooks.py").write_text(hook)
    cluster = cluster_file(tmp_path, prepare_jobs=1, sbatch={"hold": True})
    words = ["--config=reach/reach.yaml", "run.dir=run", "train.steps=3", "validation.windows=4"]
    jobs = queue("run", cluster, "demos", *words, "train.callbacks=hooks:Say", **here)
    for name in ("hooks.py", "wording.py"):
        (tmp_path / name).unlink()
    (tmp_path / "site").rename(tmp_path / "uninstalled")
    slurm("scontrol", "release", ",".join(job for job, _ in jobs.values()))
    assert wait_until_ended(*jobs["export"]) == "COMPLETED", [log.read_text() for _, log in jobs.values()]
    log = jobs["train"][1].read_text()
    assert "the hook ran" in log and "on 2 × cpu" in log
    assert [line["loss_smooth"] > 0 for line in read_metrics(str(tmp_path / "run"))] == [True] * 3

    (tmp_path / "uninstalled").rename(tmp_path / "site")
    jobs = queue("eval", cluster, "run/model", "--benchmark=reach", "--trials=1", "--jobs=1", "--out=eval", **here)
    shutil.rmtree(tmp_path / "site")
    slurm("scontrol", "release", ",".join(job for job, _ in jobs.values()))
    assert wait_until_ended(*jobs["gather"]) == "COMPLETED", jobs["eval"][1].read_text()
    assert storage.read_json(str(tmp_path / "eval/results.json"))["episodes"] == 2


def test_a_job_that_slurm_refuses_leaves_none_queued(tmp_path, settings):
    refused = wam("train", cluster_file(tmp_path, partition="typo"), *settings, f"run.dir={tmp_path}/r", status=1)
    assert "typo" in refused.stderr
    assert not slurm("squeue", "-h")


def test_an_evaluation_runs_as_an_array_and_is_gathered(tmp_path, s3_server, osmesa):
    model = make_model(tmp_path, make_spec(["front"], action_dim=4, state_dim=4, inputs={"fps": 80}))
    words = ["--tasks=door-open", "--groups=clean,light", "--trials=1", "--max-steps=10", "--seed=0", "--clip"]
    jobs = queue("eval", model, "--out=s3://wam/slurm/eval", *words, cluster_file(tmp_path))
    assert wait_until_ended(*jobs["gather"]) == "COMPLETED", jobs["eval"][1].read_text()
    assert "episodes to play: 1," in jobs["eval"][1].read_text()
    results = storage.read_json("s3://wam/slurm/eval/results.json")
    assert [(row["group"], row["steps"]) for row in results["outcomes"]] == [("clean", 10), ("light", 10)]


@pytest.mark.slow
def test_a_study_prepares_once_and_is_reported_though_a_run_fails(tmp_path, s3, osmesa):
    splits = {"full": None, "wild": {"train.lr": 1e30, "train.steps": 9}}
    columns = {name: {name: {"jobs": 1}} for name in splits}
    words = ["study", small_study(tmp_path, splits=splits, columns=columns, video_stage={}), f"--out={s3}"]
    words.append(cluster_file(tmp_path, nodes=1, prepare_jobs=1))
    jobs = queue(*words)
    assert "still queued" in wam(*words, status=1).stderr
    assert wait_until_ended(*jobs["report"]) == "COMPLETED"
    scores = storage.read_json(f"{s3}/scores.json")
    assert scores["paradigms"]["scores"]["simple"]["full"]["episodes"] == 2
    assert store.read_run(f"{s3}/runs/full/simple/seed-0").settings["model"]["init"] == f"{s3}/video-stage/model"
    assert scores["unfinished"] == ["runs/wild/simple/seed-0/eval/wild"]
    again = re.findall(r"--job-name=wam-(\w+)", wam(*words, "--dry-run").stdout)
    assert again == ["train", "export", "eval", "gather", "report"]


# In place of `wam`, for tests of the job around it. It runs the Python that it is given, and notes each start.
STAND_IN = """
import os, signal, sys, time
from pathlib import Path
folder, name, code = Path(sys.argv[1]), *sys.argv[2:]
node = int(os.environ["SLURM_PROCID"])
with (folder / f"{name}-{node}").open("a") as file:
    print(os.environ["SLURM_JOB_ID"], len(os.sched_getaffinity(0)), file=file)
start = len((folder / f"{name}-{node}").read_text().splitlines())
exec(code)
"""


def held_chain(folder, *stages, **values):
    """Each stage is its name, the code of each task, and options. Returns the ids of the jobs, which are held."""
    values = {"cpus": 1, "small_memory": "1G", "sbatch": {"hold": True}} | values
    chain = Chain(load_cluster(cluster_file(folder, **values).partition("=")[2]), Settings())
    for name, codes, options in stages:
        chain.stages.append(Stage(name, [[str(folder), f"{name}{i}", code] for i, code in enumerate(codes)], **options))
    chain.submit()
    (chain.folder / "code/wamkit/launchers/__main__.py").write_text(STAND_IN)
    return chain.jobs


def starts(folder, name, node=0):
    path = folder / f"{name}-{node}"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def run_until(condition, folder):
    """Releases held jobs until the condition holds."""

    def look():
        for job, reason in map(str.split, slurm("squeue", "-h", "-t", "PD", "-o", "%F %r").splitlines()):
            if reason.startswith("JobHeld"):
                subprocess.run(["scontrol", "release", job], capture_output=True)
        return condition()

    try:
        wait_for(look, 90)
    except AssertionError:
        pytest.fail("\n".join([slurm("squeue"), *(log.read_text() for log in folder.rglob("*_log.out"))]))


def is_idle():
    return not slurm("squeue", "-h")


@pytest.mark.parametrize("export", ["ALL", "NONE"])
def test_a_job_inherits_nothing_from_the_step_that_queued_it(tmp_path, monkeypatch, export):
    for name, value in re.findall(r"^(SLURM\w+)=(.*)$", slurm("srun", "-c1", "env"), re.MULTILINE):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SBATCH_EXPORT", export)
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    options = {"hold": True, "export": export}
    (job,) = held_chain(tmp_path, ("train", [""], {"whole_nodes": True}), cpus=2, sbatch=options)
    run_until(is_idle, tmp_path)
    assert starts(tmp_path, "train0") == [[job, "2"]], "it has both of its CPUs"
    assert (field(job, "JobState"), field(job, "Partition")) == ("COMPLETED", "main")


def test_slurm_takes_each_jobs_own_request(tmp_path):
    options = {"hold": True, "gres": "gpu:h100:2,lscratch:500", "constraint": "hopper", "mem-per-cpu": "1G"}
    stages = [("prepare", {"gpus": 1}), ("train", {"gpus": 2, "whole_nodes": True}), ("export", {})]
    jobs = held_chain(tmp_path, *((name, [""], own) for name, own in stages), gpus=2, cpus=2, sbatch=options)
    asked = [slurm("squeue", "-h", "-j", job, "-o", "%b %f").replace("gres:", "").replace("gres/", "") for job in jobs]
    assert asked == ["gpu:h100:1,lscratch:500 hopper", "gpu:h100:2,lscratch:500 hopper", "N/A (null)"]
    assert (field(jobs[1], "MinMemoryCPU"), field(jobs[2], "MinMemoryNode")) == ("1G", "1G")


def test_a_shell_of_several_tasks_trains_alone_and_an_srun_typed_in_it_does_not(tmp_path):
    (tmp_path / "place.py").write_text(
        "from wamkit.configs.settings import LaunchSettings\n"
        "from wamkit.launchers.local.placement import this_task\n"
        "with this_task(LaunchSettings(device='cpu')) as task:\n"
        "    print(f'task {task.number} of {task.tasks}')\n"
    )
    place = shlex.join([sys.executable, str(tmp_path / "place.py")])
    typed = f"({place}; srun --overlap -n2 {place}) > {shlex.quote(str(tmp_path / 'out'))}; exit\n"
    keyboard, terminal = os.openpty()
    os.write(keyboard, typed.encode())
    shell = ["srun", "-n2", "--pty", "bash", "--norc"]
    subprocess.run(shell, stdin=terminal, stdout=terminal, timeout=90, check=True)
    os.close(keyboard)
    os.close(terminal)
    assert sorted((tmp_path / "out").read_text().splitlines()) == ["task 0 of 1", "task 0 of 2", "task 1 of 2"]


def test_only_the_stopped_task_of_an_array_is_requeued(tmp_path):
    stop_once = "start > 1 or (time.sleep(1), os.kill(os.getppid(), signal.SIGTERM), time.sleep(30))"
    jobs = held_chain(tmp_path, ("prepare", ["", stop_once], {}), ("commit", [""], {}))
    run_until(is_idle, tmp_path)
    assert starts(tmp_path, "prepare1")[0][0] == jobs[0], "the last task has the array's own id"
    assert [len(starts(tmp_path, name)) for name in ("prepare0", "prepare1", "commit0")] == [1, 2, 1]


def test_a_job_that_cannot_stop_before_its_time_limit_is_requeued(tmp_path):
    ignore = "[signal.signal(number, signal.SIG_IGN) for number in (signal.SIGTERM, signal.SIGUSR2)]"
    deaf = f"start > 1 or ({ignore}, (folder / 'deaf').touch(), time.sleep(99))"
    (job,) = held_chain(tmp_path, ("train", [deaf], {}))
    run_until((tmp_path / "deaf").exists, tmp_path)
    slurm("scancel", "--signal=USR2", job)  # the warning before a time limit
    slurm("scontrol", "update", f"JobId={job}", "EndTime=now+18")
    wait_for(lambda: field(job, "Restarts") == "1" and field(job, "JobState") != "COMPLETING")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    run_until(is_idle, tmp_path)
    assert (field(job, "JobState"), len(starts(tmp_path, "train0"))) == ("COMPLETED", 2)
    assert "cannot finish in time" in "".join(log.read_text() for log in tmp_path.rglob("*_log.out"))


def test_a_job_is_requeued_when_any_node_finds_its_store_away_but_not_for_ever(tmp_path):
    code = "time.sleep(node); sys.exit(75 if node else 1)"
    stages = [("train", [code], {"nodes": 2, "whole_nodes": True}), ("export", [""], {})]
    train, _ = held_chain(tmp_path, *stages, outage_requeues=1)
    run_until(is_idle, tmp_path)
    assert (field(train, "JobState"), field(train, "Restarts"), starts(tmp_path, "export0")) == ("FAILED", "1", [])
    assert "not requeued again" in next(tmp_path.rglob(f"{train}_1_log.out")).read_text()


def test_where_slurm_does_not_requeue_a_job_is_submitted_again_and_the_chain_waits_for_it(tmp_path):
    away_once = "sys.exit(75 if start == 1 else 0)"
    after_all = "assert all(len((folder / f'{n}-0').read_text().splitlines()) == 2 for n in ('prepare0', 'prepare1'))"
    stages = [("prepare", [away_once] * 2, {}), ("train", [f"{after_all}; {away_once}"], {}), ("export", [""], {})]
    jobs = held_chain(tmp_path, *stages)
    for job in jobs:
        slurm("scontrol", "update", f"JobId={job}", "Requeue=0")  # as a site's job_submit plugin does
    run_until(is_idle, tmp_path)
    first, second = (job for job, _ in starts(tmp_path, "train0"))
    assert first == jobs[1] != second
    assert field(second, "JobState") == field(jobs[2], "JobState") == "COMPLETED"
    assert field(jobs[2], "StartTime") >= field(second, "EndTime")


def test_requeue_false_ends_a_stopped_job(tmp_path):
    stop = "os.kill(os.getppid(), signal.SIGTERM); time.sleep(30)"
    (job,) = held_chain(tmp_path, ("train", [stop], {}), sbatch={"hold": True, "requeue": False})
    assert field(job, "Requeue") == "0"
    run_until(is_idle, tmp_path)
    assert (field(job, "JobState"), len(starts(tmp_path, "train0"))) == ("FAILED", 1)
