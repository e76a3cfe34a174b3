"""The Slurm jobs of each command, with all that can be checked before they are queued."""

import logging
from collections.abc import Sequence
from typing import Any

from wamkit.checkpoints.folder import read_model
from wamkit.checkpoints.lock import RunLock
from wamkit.configs.cluster import load_cluster
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EvalSettings
from wamkit.configs.settings import Settings
from wamkit.configs.spec import Inputs, ModelSpec
from wamkit.data_prep import prepare
from wamkit.data_prep.encoders import TINY, fetch_encoders
from wamkit.launchers.commands.arguments import as_words
from wamkit.launchers.slurm.aws_keys import warn_of_expiring_keys
from wamkit.launchers.slurm.chain import Chain, Stage
from wamkit.launchers.workflows.downloads import fetch_for_prepare
from wamkit.launchers.workflows.evaluation import ModelSource
from wamkit.pipeline.inference.client import is_address
from wamkit.pipeline.training.initial_weights import open_initial_weights
from wamkit.pipeline.training.resume import plan_session, run_dir_of
from wamkit.pipeline.training.schedule import plan_batches

log = logging.getLogger(__name__)


def new_chain(cluster_file: str, settings: Settings) -> Chain:
    cluster = load_cluster(cluster_file)
    if cluster.offline and settings.wandb.mode == "online":
        raise UserError(f"wandb.mode=online, but {cluster_file} says that nodes are offline; use wandb.mode=offline")
    if cluster.gpus and settings.launch.device == "auto":
        # A node whose GPUs are out of reach must fail, not train a 6B model on its CPUs.
        settings = settings.model_copy(update={"launch": settings.launch.model_copy(update={"device": "cuda"})})
    return Chain(cluster, settings)


def add_prepare(chain: Chain, sources: Sequence[str], out: str) -> Inputs | None:
    """What the shards will hold; None, and no jobs, if they hold all of it already."""
    cluster, settings = chain.cluster, chain.settings
    fetch_for_prepare(sources, settings, cluster.offline)
    plan = prepare.checked_plan(sources, out, settings.prepare)
    if not plan.new:
        return None
    count = min(cluster.prepare_jobs, sum(entry.source.window_parts for entry in plan.new))
    gpus = 0 if settings.launch.device == "cpu" else min(cluster.gpus, 1)
    words = ["prepare", chain.config, f"--out={out}", f"launch.processes={gpus or settings.launch.processes or 1}"]
    parts = [[*words, f"--part={index}/{count}", *sources] for index in range(count)]
    chain.stages += [
        Stage("prepare", parts, gpus=gpus),
        Stage("commit", [[*words, "launch.device=cpu", *sources]]),
    ]
    return plan.inputs


def add_train(chain: Chain, coming: Inputs | None = None) -> None:
    """`coming` describes shards that an earlier job of the chain will write."""
    cluster, settings = chain.cluster, chain.settings
    processes = cluster.processes(settings.launch)
    plan_batches(settings, cluster.nodes * processes)
    RunLock(run_dir_of(settings)).refuse_if_held()
    spec: ModelSpec | None
    if coming:
        spec = ModelSpec.unscaled(settings.model.architecture, coming)
    else:
        session = plan_session(settings)
        spec = None if session.checkpoint else session.run.spec
    if spec:
        open_initial_weights(settings.model.init, spec, settings.run.seed, cluster.offline)
    if cluster.gpus and settings.prepare.encoders == TINY:
        log.warning("This queues the tiny model on %d GPUs; --config names another.", cluster.nodes * cluster.gpus)
    words = ["train", chain.config, f"launch.processes={processes}"]
    chain.stages.append(Stage("train", [words], cluster.nodes, cluster.gpus, whole_nodes=True))


def eval_chain(cluster_file: str, model: ModelSource, options: dict[str, object], jobs: int) -> Chain:
    """An array that plays the episodes, each job with its own copy of the model, and a job that gathers them."""
    chain = new_chain(cluster_file, Settings())
    if not is_address(model.source):
        folder = read_model(model.source, model.loading["revision"])
        folder.tensors()  # A Hub model is downloaded here, once.
        fetch_encoders(model.loading["encoders"] or folder.spec.inputs.encoders.name, chain.cluster.offline)
    loading = {key: value for key, value in model.loading.items() if value}
    add_evals(chain, model.source, [loading | options | {"jobs": jobs}])
    return chain


def add_evals(chain: Chain, model: str, evaluations: Sequence[dict[str, Any]]) -> None:
    """Each of `evaluations` is the options of a `wam eval`."""
    is_on_cpu = is_address(model) or all(options.get("device") == "cpu" for options in evaluations)
    gpus = 0 if is_on_cpu else min(chain.cluster.gpus, 1)
    parts, gathers = [], []
    for options in evaluations:
        # A job whose GPU is out of reach must fail, not run a 6B model on its CPUs.
        words = ["eval", model, "--same-model", *as_words({"device": "cuda" if gpus else None} | options)]
        jobs = options.get("jobs") or EvalSettings().jobs
        parts += [[*words, f"--part={index}/{jobs}"] for index in range(jobs)]
        gathers.append([*words, "--gather"])
    # Gathering refuses missing episodes by itself, and one evaluation's failure must not cost the others their totals.
    chain.stages += [Stage("eval", parts, gpus=gpus), Stage("gather", gathers, after="afterany")]


def send(chain: Chain, dry_run: bool) -> None:
    warn_of_expiring_keys([chain])
    print(chain.script() if dry_run else chain.submit())
