"""What each job of a chain asks of Slurm: only what that job needs."""

import math
import os
from typing import NamedTuple

from wamkit.configs.cluster import GPU_OPTIONS, Cluster, Options

# These choose or shape GPU nodes, so a job without a GPU does not get them.
GPU_NODE_OPTIONS = (
    *("constraint", "prefer", "qos", "reservation", "nodelist", "nodefile"),
    *("gres", "gres-flags", "gpu-bind", "gpu-freq", "tres-bind", "mem-per-gpu"),
)
# These are for the job that takes whole nodes.
TRAINING_OPTIONS = ("exclusive", "switches", "contiguous", "segment")
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
# Sites and users set these defaults in their shells, as SBATCH_ACCOUNT and so on.
SHELL_DEFAULTS = ("account", "partition", "qos", "reservation", "constraint", "clusters", "wckey")


class Stage(NamedTuple):
    """One job of a chain, or one array of jobs."""

    name: str
    commands: list[list[str]]  # of `wam`; several make an array
    nodes: int = 1
    gpus: int = 0  # on each node
    whole_nodes: bool = False  # otherwise it takes one GPU's share of the CPUs, and `small_memory`
    after: str = "afterok"  # how the stage before it must have ended

    @property
    def is_cpu_job(self) -> bool:
        """Whether it goes where the jobs without a GPU go. Training never does, even on CPUs."""
        return not (self.gpus or self.whole_nodes)


def request(cluster: Cluster, stage: Stage) -> Options:
    """Returns the sbatch options of `stage` by name, where True is a bare flag."""
    node_cpus = cluster.cpus or 8 * max(cluster.gpus, 1)
    named = {
        "partition": (stage.is_cpu_job and cluster.cpu_partition) or cluster.partition,
        "account": cluster.account,
        "time": str(math.ceil(cluster.minutes)),
        "signal": f"USR2@{math.ceil(60 * cluster.warning_minutes)}",
        "nodes": str(stage.nodes),
        "ntasks-per-node": "1",
        "cpus-per-task": str(node_cpus if stage.whole_nodes else max(1, node_cpus // max(cluster.gpus, 1))),
    }
    options: Options = {"job-name": f"wam-{stage.name}", "requeue": True}
    options |= {name: value for name in SHELL_DEFAULTS if (value := os.environ.get(f"SBATCH_{name.upper()}"))}
    options |= {name: value for name, value in named.items() if value} | cluster.sbatch

    if not stage.whole_nodes:
        options = _without(options, TRAINING_OPTIONS)
    if stage.is_cpu_job and (cluster.gpus or cluster.cpu_partition):
        options = _without(options, GPU_NODE_OPTIONS + GPU_OPTIONS)
    if stage.gpus:
        options |= _gpus(cluster, stage)
    # Slurm takes memory in one form only.
    memory = cluster.memory if stage.whole_nodes else cluster.small_memory
    if memory:
        options = _without(options, MEMORY_OPTIONS) | {"mem": memory}
    if stage.is_cpu_job:
        if cluster.cpu_sbatch.keys() & set(MEMORY_OPTIONS):
            options = _without(options, MEMORY_OPTIONS)
        options |= cluster.cpu_sbatch
    if options["requeue"] is False:
        options["no-requeue"] = True
    return {name: value for name, value in options.items() if value is not False}


def _without(options: Options, names: tuple[str, ...]) -> Options:
    return {name: value for name, value in options.items() if name not in names}


def _gpus(cluster: Cluster, stage: Stage) -> Options:
    """Asks for GPUs by the option that the cluster file uses, since some clusters take only one of the options."""
    asked = cluster.gpu_request
    count = stage.gpus * (stage.nodes if asked.option == "gpus" else 1)
    gpus = f"{asked.type}:{count}" if asked.type else str(count)
    if asked.option == "gres":
        return {"gres": ",".join([f"gpu:{gpus}", *asked.other_gres])}
    return {asked.option: gpus}
