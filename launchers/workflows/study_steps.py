"""The steps of a study as `wam` commands, run on this machine or queued on Slurm."""

import logging
import shutil
from collections.abc import Sequence
from typing import Any, NamedTuple

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings
from wamkit.configs.spec import Inputs
from wamkit.configs.system import storage
from wamkit.data_prep.encoders import fetch_encoders
from wamkit.data_prep.shards import ShardSet
from wamkit.launchers.local.isolated import run_command
from wamkit.launchers.slurm import stages
from wamkit.launchers.slurm.aws_keys import warn_of_expiring_keys
from wamkit.launchers.slurm.chain import Chain
from wamkit.launchers.slurm.client import SlurmError, call_with_retries
from wamkit.launchers.slurm.request import Stage
from wamkit.launchers.workflows.arguments import as_words
from wamkit.launchers.workflows.study_checks import check_actions
from wamkit.pipeline.study.folder import StudyFolder
from wamkit.pipeline.study.plan import Cell
from wamkit.pipeline.study.video_stage import VIDEO_STAGE

log = logging.getLogger(__name__)

VIDEOS = 2  # of each evaluation
JOBS = "jobs.json"


class StudyWork(NamedTuple):
    """A study, its data, and which of its steps are to run."""

    folder: StudyFolder
    shards: str
    trains: bool
    evaluates: bool
    robotwin_results: str | None  # RoboTwin's eval_result folder

    def evaluations(self, run: str) -> dict[Cell, dict[str, Any]]:
        """Returns the options of each `wam eval` that is left for `run`."""
        if not self.evaluates:
            return {}
        folder = self.folder
        # RoboTwin's results are read again each time, since its folder may have changed.
        cells = folder.runs[run] if self.robotwin_results else folder.unscored(run)
        left = {}
        for cell in cells:
            options = folder.plan.options(cell) | {"out": folder.at(cell.folder), "video_steps": cell.video_steps}
            if options["benchmark"] != "robotwin":
                left[cell] = {"videos": VIDEOS} | folder.plan.loading() | options
            elif self.robotwin_results:
                left[cell] = options | {"read": self.robotwin_results}
        return left


def run_share(work: StudyWork, index: int, count: int) -> None:
    """Trains and scores share `index` of `count` of the runs, on this machine.

    What fails is left for the next call, so that one run that diverges does not hold up the rest.
    """
    folder = work.folder
    for run in list(folder.runs)[index::count]:
        if work.trains and folder.is_untrained(run):
            log.info("\n== %s", run)
            run_command(["run"], folder.settings(run, work.shards))
            folder.forget_results()  # Any that are left from an earlier model must be refused.
        if not folder.has_model(run):
            continue
        for cell, options in work.evaluations(run).items():
            log.info("\n== %s", cell.folder)
            options.pop("jobs", None)  # It applies only when the study is sent to Slurm.
            run_command(["eval", folder.model(run), *as_words(options)])


def queue_study(work: StudyWork, cluster_file: str, shared: Settings, sources: Sequence[str], dry_run: bool) -> None:
    """Queues a chain that prepares `sources`, one for the video stage, one for each run, and then the report.

    The runs wait for the first two to succeed, and the report is written whatever became of them.
    With `dry_run`, it prints the job scripts instead.
    """
    folder = work.folder
    first = stages.new_chain(cluster_file, shared)
    coming_inputs = stages.add_prepare(first, sources, work.shards) if sources else None
    if work.evaluates:
        inputs = coming_inputs or ShardSet(work.shards).manifest.inputs
        check_actions(folder, inputs.action_dim)
        # Training does not need the encoders, so nothing else would find them missing before its end.
        fetch_encoders(folder.plan.loading().get("encoders", inputs.encoders.name), first.cluster.offline)
    leading = [first]
    trains_video = work.trains and folder.needs_video_model()
    if trains_video:
        video = stages.new_chain(cluster_file, folder.settings(VIDEO_STAGE, work.shards))
        stages.add_train(video, coming_inputs)
        stages.add_export(video, folder.at(VIDEO_STAGE), folder.model(VIDEO_STAGE))
        leading.append(video)
    chains = [_run_chain(work, run, cluster_file, coming_inputs, trains_video) for run in folder.runs]
    chains = [chain for chain in chains if chain.stages]
    last = stages.new_chain(cluster_file, shared)
    report = ["study", f"--out={folder.url}", "--only=timing,report"]
    last.stages.append(Stage("report", [report], gpus=min(last.cluster.gpus, 1)))

    warn_of_expiring_keys([*leading, *chains, last])
    if dry_run:
        print("\n".join(chain.script() for chain in [*leading, *chains, last]))
        return
    _submit_all_or_none(leading, chains, last, folder.at(JOBS))
    print(f"Queued {len(chains) + trains_video} runs. The report will be {folder.at('report.html')}")


def _run_chain(
    work: StudyWork, run: str, cluster_file: str, coming_inputs: Inputs | None, is_init_coming: bool
) -> Chain:
    folder = work.folder
    chain = stages.new_chain(cluster_file, folder.settings(run, work.shards))
    if work.trains and folder.is_untrained(run):
        stages.add_train(chain, coming_inputs, is_init_coming)
        stages.add_export(chain, folder.at(run), folder.model(run))
    will_have_model = chain.stages or folder.has_model(run)
    if will_have_model and (evaluations := work.evaluations(run)):
        stages.add_evals(chain, folder.model(run), list(evaluations.values()))
    return chain


def _submit_all_or_none(leading: list[Chain], chains: list[Chain], last: Chain, record: str) -> None:
    """The `leading` chains run one after another, and then all `chains` side by side."""
    everything = [*leading, *chains, last]
    try:
        dependency = None
        for chain in leading:
            if chain.stages:
                print(chain.submit(dependency))
                dependency = f"afterok:{chain.jobs[-1]}"
        for chain in chains:
            print(chain.submit(dependency))
        ends = [chain.jobs[-1] for chain in (*leading, *chains) if chain.jobs]
        print(last.submit(":".join(["afterany", *ends]) if ends else None))
        storage.write_manifest(record, "jobs", 1, {"jobs": [job for chain in everything for job in chain.jobs]})
    except BaseException:
        for chain in reversed(everything):
            chain.cancel()
        raise


def refuse_if_queued(folder: StudyFolder) -> None:
    """Raises a UserError if Slurm still has jobs of the study in `folder`."""
    record = folder.at(JOBS)
    if not storage.exists(record) or not shutil.which("squeue"):
        return
    try:
        queued = call_with_retries("squeue", "-h", "-o", "%F").split()
    except SlurmError as error:
        raise UserError(f"squeue cannot say whether this study is still queued: {error}") from None
    if jobs := [job for job in storage.read_manifest(record, "jobs", 1)["jobs"] if job in queued]:
        raise UserError(f"this study is still queued as {format_list(jobs)}; wait, or scancel the jobs in {record}")
