"""Queues `wam` commands as a chain of Slurm jobs."""

import json
import logging
import shlex
import shutil
import sys
import time
import uuid
from itertools import pairwise
from pathlib import Path

from wamkit.configs.cluster import Cluster
from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.launchers.slurm.client import SlurmError, call_with_retries, sbatch
from wamkit.launchers.slurm.code_copy import copy_code
from wamkit.launchers.slurm.job import JobFile
from wamkit.launchers.slurm.request import Stage, request

log = logging.getLogger(__name__)


class Chain:
    """Slurm jobs that run one after another, each a `wam` command.

    The jobs run a copy of the code and the settings, so that editing either changes no job that waits or is requeued.
    """

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self.cluster = cluster
        self.settings = settings
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.folder = Path(cluster.jobs_dir, name).expanduser().absolute()
        if not str(self.folder).isprintable() or {"%", "\\"} & set(str(self.folder)):
            raise UserError(f"Slurm would misread the path {self.folder!s:.200}; choose another jobs_dir")
        self.config = f"--config={self.folder / 'settings.yaml'}"  # the option that gives a command those settings
        self.stages: list[Stage] = []
        self.jobs: list[str] = []  # the ids of those that are queued

    def script(self) -> str:
        """Returns the job scripts that `submit` would queue."""
        dependencies = [None, *(f"{stage.after}:<{before.name}>" for before, stage in pairwise(self.stages))]
        return "\n".join(map(self._script, self.stages, dependencies))

    def submit(self, dependency: str | None = None) -> str:
        """Queues all stages or none, and returns a line for each. `dependency` is the first's, as sbatch takes it."""
        if not shutil.which("sbatch") or not shutil.which("srun"):
            raise UserError("Slurm's sbatch and srun are not on PATH; run this on the cluster's login node")
        self._freeze()
        lines = []
        try:
            for stage in self.stages:
                self._submit(stage, f"{stage.after}:{self.jobs[-1]}" if self.jobs else dependency)
                job = self.jobs[-1]
                first_task = f"{job}_0" if len(stage.commands) > 1 else job
                lines.append(f"{stage.name}: job {job}, log {self.folder}/{first_task}_0_log.out")
        except BaseException:
            self.cancel()
            raise
        return "\n".join(lines)

    def cancel(self) -> None:
        """Cancels the jobs that `submit` has queued."""
        try:
            if self.jobs:
                call_with_retries("scancel", *self.jobs)
        except SlurmError as error:
            log.error("Jobs may still be queued (%s); run: scancel %s", error, " ".join(self.jobs))
        self.jobs = []

    def _submit(self, stage: Stage, dependency: str | None) -> None:
        script = self.folder / f"{stage.name}.sh"
        script.write_text(self._script(stage, dependency), "utf-8")
        may_requeue = "requeue" in request(self.cluster, stage)
        job = JobFile(stage.commands, may_requeue, self.cluster.outage_requeues)
        script.with_suffix(".json").write_text(json.dumps(job._asdict()))
        try:
            self.jobs.append(sbatch(script))
        except SlurmError as error:
            hint = "\nIt has no GPU: `cpu_partition` and `cpu_sbatch` say where it runs." if stage.is_cpu_job else ""
            raise UserError(f"Slurm refused the {stage.name} job, so nothing is queued: {error}{hint}") from None

    def _freeze(self) -> None:
        copy_code(self.folder / "code")
        settings = json.dumps(self.settings.model_dump(mode="json"), indent=1, ensure_ascii=False)
        (self.folder / "settings.yaml").write_text(settings, "utf-8")

    def _script(self, stage: Stage, dependency: str | None) -> str:
        is_array = len(stage.commands) > 1
        logs = self.folder / ("%A_%a" if is_array else "%j")
        options = request(self.cluster, stage) | {"output": f"{logs}_0_log.out", "open-mode": "append"}
        if is_array:
            options["array"] = f"0-{len(stage.commands) - 1}"
        if dependency:
            # Otherwise a job whose predecessor failed would wait for ever.
            options |= {"dependency": dependency, "kill-on-invalid-dep": "yes"}
        srun = ["srun", "--unbuffered", "--kill-on-bad-exit=1", "--open-mode=append", f"--output={logs}_%t_log.out"]
        python = [
            sys.executable,
            "-P",
            "-u",
            "-m",
            "wamkit.launchers.slurm.job",
            str(self.folder / f"{stage.name}.json"),
        ]
        lines = [
            "#!/bin/bash",
            *(_sbatch_line(name, value) for name, value in options.items()),
            *(f"# runs: {shlex.join(['wam', *words])!r}" for words in stage.commands),
            *self.cluster.setup,
            f"export PYTHONPATH={shlex.quote(str(self.folder / 'code'))}${{PYTHONPATH:+:$PYTHONPATH}}",
            # srun inherits --export=NONE from sbatch, and in some Slurm versions does not inherit --cpus-per-task.
            "export SLURM_EXPORT_ENV=ALL SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK",
            *(["export HF_HUB_OFFLINE=1"] if self.cluster.offline else []),
            shlex.join([*srun, *python]),
        ]
        return "\n".join(lines) + "\n"


def _sbatch_line(option: str, value: bool | str) -> str:
    return f"#SBATCH --{option}" if value is True else f"#SBATCH --{option}={shlex.quote(str(value))}"
