"""The steps of a study as `wam` commands, run on this machine or queued on Slurm."""

import logging
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.configs.system.signals import INTERRUPTED
from wamkit.data_prep.encoders import fetch_encoders
from wamkit.data_prep.shards import ShardSet
from wamkit.launchers.commands.arguments import as_words
from wamkit.launchers.local.isolated import run_command
from wamkit.launchers.slurm import stages
from wamkit.launchers.slurm.aws_keys import warn_of_expiring_keys
from wamkit.launchers.slurm.chain import Chain, Stage
from wamkit.launchers.slurm.client import SlurmError, call_with_retries
from wamkit.launchers.workflows.study_checks import check_actions
from wamkit.pipeline.study.folder import StudyFolder
from wamkit.pipeline.study.plan import Cell

log = logging.getLogger(__name__)

VIDEOS = 2  # of each evaluation


class Work(NamedTuple):
    folder: StudyFolder
    shards: str
    trains: bool
    evaluates: bool
    robotwin: str | None  # its eval_result folder

    def evaluations(self, run: str) -> dict[Cell, dict[str, object]]:
        """The options of each `wam eval` that is left."""
        folder, left = self.folder, {}
        # RoboTwin's results are read again each time, since its folder may have changed.
        cells = folder.runs[run] if self.robotwin else folder.unscored(run)
        for cell in cells if self.evaluates else []:
            options = folder.plan.options(cell) | {"out": folder.at(cell.folder), "video_steps": cell.video_steps}
            if options["benchmark"] != "robotwin":
                left[cell] = {"videos": VIDEOS} | folder.plan.loading() | options
            elif self.robotwin:
                left[cell] = options | {"read": self.robotwin}
        return left


def run_share(work: Work, index: int, count: int) -> bool:
    """Whether it was not stopped. What fails is left, so that one run that diverges does not hold up the rest."""
    folder = work.folder
    for run in list(folder.runs)[index::count]:
        if work.trains and folder.is_untrained(run):
            log.info("\n== %s", run)
            if run_command(["run"], folder.settings(run, work.shards)) == INTERRUPTED:
                return False
            folder.forget_results()  # Any that are left from an earlier model must be refused.
        for cell, options in work.evaluations(run).items() if folder.has_model(run) else []:
            log.info("\n== %s", cell.folder)
            options.pop("jobs", None)  # It holds for when the study is sent to Slurm.
            if run_command(["eval", folder.model(run), *as_words(options)]) == INTERRUPTED:
                return False
    return True


def queue(work: Work, cluster: str, shared: Settings, sources: Sequence[str], dry_run: bool) -> None:
    """A chain for each run, all after the one that prepares, and then the report, whatever became of them."""
    folder, first, chains = work.folder, stages.new_chain(cluster, shared), []
    coming = stages.add_prepare(first, sources, work.shards) if sources else None
    if work.evaluates:
        inputs = coming or ShardSet(work.shards).manifest.inputs
        check_actions(folder, inputs.action_dim)
        # Training does not need them, so nothing else would find them missing before its end.
        fetch_encoders(folder.plan.loading().get("encoders", inputs.encoders.name), first.cluster.offline)
    for run in folder.runs:
        chain = stages.new_chain(cluster, folder.settings(run, work.shards))
        if work.trains and folder.is_untrained(run):
            stages.add_train(chain, coming)
            chain.stages.append(Stage("export", [["export", f"--out={folder.model(run)}", folder.at(run)]]))
        if (chain.stages or folder.has_model(run)) and (left := work.evaluations(run)):
            stages.add_evals(chain, folder.model(run), list(left.values()))
        chains += [chain] if chain.stages else []
    last, words = stages.new_chain(cluster, shared), ["study", f"--out={folder.url}"]
    last.stages.append(Stage("report", [[*words, "--only=timing,report"]], gpus=min(last.cluster.gpus, 1)))
    warn_of_expiring_keys([first, *chains, last])
    if dry_run:
        print("\n".join(chain.script() for chain in [first, *chains, last]))
        return
    _submit(first, chains, last, folder.at("jobs.json"))
    print(f"Queued {len(chains)} runs. The report will be {folder.at('report.html')}")


def _submit(first: Chain, chains: list[Chain], last: Chain, record: str) -> None:
    """All or none."""
    try:
        if first.stages:
            print(first.submit())
        for chain in chains:
            print(chain.submit(f"afterok:{first.jobs[-1]}" if first.jobs else None))
        ends = [chain.jobs[-1] for chain in (first, *chains) if chain.jobs]
        print(last.submit(":".join(["afterany", *ends]) if ends else None))
        storage.write_manifest(record, "jobs", 1, {"jobs": [job for c in (first, *chains, last) for job in c.jobs]})
    except BaseException:
        for chain in (last, *chains, first):
            chain.cancel()
        raise


def refuse_if_queued(folder: StudyFolder) -> None:
    if not storage.exists(record := folder.at("jobs.json")) or not shutil.which("squeue"):
        return
    try:
        live = call_with_retries("squeue", "-h", "-o", "%F").split()
    except SlurmError as error:
        raise UserError(f"squeue cannot say whether this study is still queued: {error}") from None
    if jobs := [job for job in storage.read_manifest(record, "jobs", 1)["jobs"] if job in live]:
        raise UserError(f"this study is still queued as {format_list(jobs)}; wait, or scancel the jobs in {record}")
