"""Queues `wam` commands as a chain of Slurm jobs, through submitit."""

import importlib
import json
import math
import shlex
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import _make_sbatch_string

from wamkit.configs.cluster import Cluster
from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.launchers.job import run_job

PACKAGES = ("checkpoints", "configs", "data_prep", "launchers", "pipeline")


class Stage(NamedTuple):
    name: str
    commands: list[list[str]]  # of `wam`; several make an array
    nodes: int = 1
    gpus: int = 0  # on each node
    whole_nodes: bool = False  # otherwise it takes one GPU's share of the CPUs, and `small_memory`
    after: str = "afterok"  # how the stage before it must have ended


class Chain:
    """Jobs run a copy of the code and settings, so that editing either changes no job that waits or is requeued."""

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self.cluster, self.settings = cluster, settings
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.folder = Path(cluster.jobs_dir, name).expanduser().absolute()
        if not str(self.folder).isprintable() or "%" in str(self.folder):
            raise UserError(f"Slurm would misread the path {self.folder!s:.200}; choose another jobs_dir")
        self.config = f"--config={self.folder / 'settings.yaml'}"
        self.stages: list[Stage] = []
        self.jobs: list[str] = []  # the ids of those that are queued

    def script(self) -> str:
        """What `submit` would queue."""
        scripts = []
        for number, stage in enumerate(self.stages):
            options = self._options(stage, f"{stage.after}:<{self.stages[number - 1].name}>" if number else None)
            if len(stage.commands) > 1:
                options["map_count"] = len(stage.commands)
            command = f"{self._python()} -u -m submitit.core._submit {shlex.quote(str(self.folder))}"
            runs = "".join(f"# runs: {shlex.join(['wam', *words])!r}\n" for words in stage.commands)
            scripts.append(_make_sbatch_string(command, self.folder, **options) + runs)
        return "\n".join(scripts)

    def submit(self, dependency: str | None = None) -> str:
        """Queues all stages or none, and returns a line for each. `dependency` is the first's, as sbatch takes it."""
        if not shutil.which("sbatch") or not shutil.which("srun"):
            raise UserError("Slurm's sbatch and srun are not on PATH; run this on the cluster's login node")
        self._freeze()
        lines = []
        try:
            for stage in self.stages:
                executor = submitit.SlurmExecutor(self.folder, python=self._python())
                executor.update_parameters(
                    **self._options(stage, f"{stage.after}:{self.jobs[-1]}" if self.jobs else dependency)
                )
                job = executor.map_array(run_job, stage.commands)[0]
                self.jobs.append(job.job_id.partition("_")[0])
                lines.append(f"{stage.name}: job {self.jobs[-1]}, log {self.folder / f'{job.job_id}_0_log.out'}")
        except FailedJobError as error:
            self.cancel()
            raise UserError(f"Slurm refused the {stage.name} job, so nothing is queued: {str(error).strip()}") from None
        return "\n".join(lines)

    def cancel(self) -> None:
        if self.jobs:
            subprocess.run(["scancel", *self.jobs], check=False)
        self.jobs = []

    def _freeze(self) -> None:
        code = self.folder / "code" / "wamkit"
        for name in PACKAGES:
            source = Path(importlib.import_module(f"wamkit.{name}").__path__[0])
            shutil.copytree(source, code / name, ignore=shutil.ignore_patterns("__pycache__"))
        # A regular package hides the installed one entirely.
        (code / "__init__.py").touch()
        (self.folder / "settings.yaml").write_text(
            json.dumps(self.settings.model_dump(mode="json"), indent=1, ensure_ascii=False), "utf-8"
        )

    def _python(self) -> str:
        return f"{shlex.quote(sys.executable)} -P"

    def _options(self, stage: Stage, dependency: str | None) -> dict[str, Any]:
        cluster = self.cluster
        extra = {name.replace("_", "-"): value for name, value in cluster.sbatch.items()}
        # Some clusters give GPUs only through `gres`, as in gpu:h100:8.
        gres = extra.pop("gres", None)
        if gres and stage.gpus:
            extra["gres"] = gres if stage.whole_nodes else f"{str(gres).rpartition(':')[0]}:{stage.gpus}"
        if not stage.whole_nodes:
            extra.pop("exclusive", None)
        extra = {"requeue": True, **{name: value for name, value in extra.items() if value is not False}}
        if dependency:
            # Otherwise a job whose predecessor failed would wait for ever.
            extra |= {"dependency": dependency, "kill-on-invalid-dep": "yes"}
        cpus = cluster.cpus or 8 * max(cluster.gpus, 1)
        setup = [
            *cluster.setup,
            f"export PYTHONPATH={shlex.quote(str(self.folder / 'code'))}${{PYTHONPATH:+:$PYTHONPATH}}",
            # srun does not inherit it from sbatch in some Slurm versions.
            "export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK",
            *(["export HF_HUB_OFFLINE=1"] if cluster.offline else []),
        ]
        return {
            "job_name": f"wam-{stage.name}",
            "partition": cluster.partition
            if stage.gpus or stage.whole_nodes
            else cluster.cpu_partition or cluster.partition,
            "account": cluster.account,
            "time": math.ceil(cluster.minutes),
            "signal_delay_s": math.ceil(60 * cluster.warning_minutes),
            "nodes": stage.nodes,
            "ntasks_per_node": 1,
            "cpus_per_task": cpus if stage.whole_nodes else max(1, cpus // max(cluster.gpus, 1)),
            "gpus_per_node": None if gres else stage.gpus or None,
            "mem": cluster.memory if stage.whole_nodes else cluster.small_memory,
            "setup": setup,
            "stderr_to_stdout": True,
            "srun_args": ["--kill-on-bad-exit=1"],
            "additional_parameters": extra,
        }
