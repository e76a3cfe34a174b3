"""Queues `wam` commands as a chain of Slurm jobs."""

import importlib
import json
import logging
import shlex
import shutil
import sys
import time
import uuid
from pathlib import Path

import wamkit
from wamkit.configs.cluster import Cluster
from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.launchers.slurm.client import SlurmError, call_with_retries, sbatch
from wamkit.launchers.slurm.job import JobFile
from wamkit.launchers.slurm.request import Stage, request

__all__ = ["Chain", "Stage"]

PACKAGES = ("checkpoints", "configs", "data_prep", "launchers", "pipeline")

log = logging.getLogger(__name__)


class Chain:
    """Jobs run a copy of the code and settings, so that editing either changes no job that waits or is requeued."""

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self.cluster, self.settings = cluster, settings
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        self.folder = Path(cluster.jobs_dir, name).expanduser().absolute()
        if not str(self.folder).isprintable() or {"%", "\\"} & set(str(self.folder)):
            raise UserError(f"Slurm would misread the path {self.folder!s:.200}; choose another jobs_dir")
        self.config = f"--config={self.folder / 'settings.yaml'}"
        self.stages: list[Stage] = []
        self.jobs: list[str] = []  # the ids of those that are queued

    def script(self) -> str:
        """What `submit` would queue."""
        before = [f"{stage.after}:<{self.stages[n - 1].name}>" if n else None for n, stage in enumerate(self.stages)]
        return "\n".join(map(self._script, self.stages, before))

    def submit(self, dependency: str | None = None) -> str:
        """Queues all stages or none, and returns a line for each. `dependency` is the first's, as sbatch takes it."""
        if not shutil.which("sbatch") or not shutil.which("srun"):
            raise UserError("Slurm's sbatch and srun are not on PATH; run this on the cluster's login node")
        self._freeze()
        lines = []
        try:
            for stage in self.stages:
                self._submit(stage, f"{stage.after}:{self.jobs[-1]}" if self.jobs else dependency)
                first = self.jobs[-1] + ("_0" if len(stage.commands) > 1 else "")
                lines.append(f"{stage.name}: job {self.jobs[-1]}, log {self.folder / f'{first}_0_log.out'}")
        except BaseException:
            self.cancel()
            raise
        return "\n".join(lines)

    def cancel(self) -> None:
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
        code = self.folder / "code" / "wamkit"
        for name in PACKAGES:
            source = Path(importlib.import_module(f"wamkit.{name}").__path__[0])
            shutil.copytree(source, code / name, ignore=shutil.ignore_patterns("__pycache__"))
        # A regular package hides the installed one entirely.
        shutil.copy(wamkit.__file__, code / "__init__.py")
        (self.folder / "settings.yaml").write_text(
            json.dumps(self.settings.model_dump(mode="json"), indent=1, ensure_ascii=False), "utf-8"
        )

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
            *(f"#SBATCH --{name}" + ("" if v is True else f"={shlex.quote(str(v))}") for name, v in options.items()),
            *(f"# runs: {shlex.join(['wam', *words])!r}" for words in stage.commands),
            *self.cluster.setup,
            f"export PYTHONPATH={shlex.quote(str(self.folder / 'code'))}${{PYTHONPATH:+:$PYTHONPATH}}",
            # srun inherits --export=NONE from sbatch, and in some Slurm versions does not inherit --cpus-per-task.
            "export SLURM_EXPORT_ENV=ALL SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK",
            *(["export HF_HUB_OFFLINE=1"] if self.cluster.offline else []),
            shlex.join([*srun, *python]),
        ]
        return "\n".join(lines) + "\n"
