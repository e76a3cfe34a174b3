"""The Slurm jobs of each command, with all that can be checked before they are queued."""

import logging
from collections.abc import Sequence
from typing import Any

from wamkit.checkpoints.lock import RunLock
from wamkit.configs.cluster import load_cluster
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EvalSettings
from wamkit.configs.settings import Settings
from wamkit.configs.spec import Inputs, ModelSpec
from wamkit.data_prep.encoders import TINY, fetch_encoders
from wamkit.data_prep.robots import plan_robots
from wamkit.launchers.slurm.aws_keys import warn_of_expiring_keys
from wamkit.launchers.slurm.chain import Chain
from wamkit.launchers.slurm.request import Stage
from wamkit.launchers.workflows.arguments import as_words
from wamkit.launchers.workflows.downloads import fetch_for_prepare
from wamkit.launchers.workflows.model_source import ModelSource
from wamkit.pipeline.inference.client import is_address
from wamkit.pipeline.training.extensions import check_extensions
from wamkit.pipeline.training.initial_weights import open_initial_weights
from wamkit.pipeline.training.resume import plan_session, run_dir_of
from wamkit.pipeline.training.schedule import plan_batches

log = logging.getLogger(__name__)


def new_chain(cluster_file: str, settings: Settings) -> Chain:
    """Returns a chain with no jobs yet, for that cluster and those settings."""
    cluster = load_cluster(cluster_file)
    if cluster.offline and settings.wandb.mode == "online":
        raise UserError(f"wandb.mode=online, but {cluster_file} says that nodes are offline; use wandb.mode=offline")
    if cluster.gpus and settings.launch.device == "auto":
        # A node whose GPUs are out of reach must fail, not train a 6B model on its CPUs.
        settings = settings.replace({"launch.device": "cuda"})
    return Chain(cluster, settings)


def add_prepare(chain: Chain, sources: Sequence[str], out: str) -> Inputs | None:
    """Adds an array of jobs that encode `sources` into `out`, and a job that commits them.

    Returns:
        What the first robot's shards will hold; or None, with no jobs added, if all sources are there already.
    """
    cluster = chain.cluster
    settings = chain.settings
    fetch_for_prepare(sources, settings, cluster.offline)
    plans = plan_robots(sources, out, settings.prepare)
    parts = sum(entry.source.window_parts for plan in plans for entry in plan.new)
    if not parts:
        return None
    jobs = min(cluster.prepare_jobs, parts)
    gpus = 0 if settings.launch.device == "cpu" else min(cluster.gpus, 1)
    processes = gpus or settings.launch.processes or 1
    words = ["prepare", chain.config, f"--out={out}", f"launch.processes={processes}"]
    shares = [[*words, f"--part={index}/{jobs}", *sources] for index in range(jobs)]
    chain.stages.append(Stage("prepare", shares, gpus=gpus))
    chain.stages.append(Stage("commit", [[*words, "launch.device=cpu", *sources]]))
    return plans[0].inputs


def add_train(chain: Chain, coming_inputs: Inputs | None = None, is_init_coming: bool = False) -> None:
    """Adds the training job.

    Args:
        chain: The chain, with the run's settings.
        coming_inputs: Describes the shards, if an earlier job has yet to write them.
        is_init_coming: Whether an earlier job has yet to write `model.init`, so that it cannot be checked now.
    """
    cluster = chain.cluster
    settings = chain.settings
    processes = cluster.processes(settings.launch)
    plan_batches(settings, cluster.nodes * processes)
    check_extensions(settings)
    RunLock(run_dir_of(settings)).refuse_if_held()
    spec = _spec_of_new_run(settings, coming_inputs)
    if spec and not is_init_coming:
        open_initial_weights(settings.model.init, spec, settings.run.seed, cluster.offline)
    if cluster.gpus and settings.prepare.encoders == TINY:
        log.warning("This queues the tiny model on %d GPUs; --config names another.", cluster.nodes * cluster.gpus)
    words = ["train", chain.config, f"launch.processes={processes}"]
    chain.stages.append(Stage("train", [words], cluster.nodes, cluster.gpus, whole_nodes=True))


def _spec_of_new_run(settings: Settings, coming_inputs: Inputs | None) -> ModelSpec | None:
    """Returns None for a run that resumes, since that needs no starting weights."""
    if coming_inputs:
        return ModelSpec.unscaled(settings.model.architecture, coming_inputs)
    session = plan_session(settings)
    return None if session.checkpoint else session.run.spec


def add_export(chain: Chain, run_dir: str, out: str) -> None:
    """Adds a job that exports the last checkpoint of `run_dir` to the model folder `out`."""
    chain.stages.append(Stage("export", [["export", f"--out={out}", run_dir]]))


def eval_chain(cluster_file: str, model: ModelSource, options: dict[str, Any]) -> Chain:
    """Returns the jobs of one `wam eval` of `model`, with those command-line `options`."""
    chain = new_chain(cluster_file, Settings())
    if not model.is_server:
        folder = model.folder
        folder.tensors()  # A Hub model is downloaded here, once.
        fetch_encoders(model.options.get("encoders") or folder.spec.inputs.encoders.name, chain.cluster.offline)
    # The jobs get one checkpoint, since a run may go on while they wait.
    add_evals(chain, model.url if model.is_server else model.folder.url, [options])
    return chain


def add_evals(chain: Chain, model: str, evaluations: Sequence[dict[str, Any]]) -> None:
    """Adds an array that plays episodes, each job with its own copy of `model`, and an array that gathers them.

    Each of `evaluations` is the options of one `wam eval`.
    """
    is_on_cpu = is_address(model) or all(options.get("device") == "cpu" for options in evaluations)
    gpus = 0 if is_on_cpu else min(chain.cluster.gpus, 1)
    # A job whose GPU is out of reach must fail, not run a 6B model on its CPUs.
    device = {"device": "cuda"} if gpus else {}
    shares = []
    gathers = []
    for options in evaluations:
        words = ["eval", model, "--same-model", *as_words(device | options)]
        jobs = options.get("jobs") or EvalSettings().jobs
        shares += [[*words, f"--part={index}/{jobs}"] for index in range(jobs)]
        gathers.append([*words, "--gather"])
    chain.stages.append(Stage("eval", shares, gpus=gpus))
    # Gathering refuses missing episodes by itself, and one evaluation's failure must not cost the others their totals.
    chain.stages.append(Stage("gather", gathers, after="afterany"))


def send(chain: Chain, dry_run: bool) -> None:
    """Queues `chain` and prints its jobs; or, with `dry_run`, only prints their scripts."""
    warn_of_expiring_keys([chain])
    print(chain.script() if dry_run else chain.submit())
