"""Runs a study: it prepares the data once, trains and scores every model, and writes the report."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from wamkit.checkpoints.folder import read_model
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.files import is_download
from wamkit.configs.keys import dotted, parse_overrides
from wamkit.configs.settings import Settings
from wamkit.configs.study import load_study
from wamkit.configs.system import storage
from wamkit.configs.system.signals import Interrupted, interruptible
from wamkit.data_prep.robots import plan_robots
from wamkit.data_prep.shards import ShardSet, latest
from wamkit.data_prep.shards.layout import robot_sets
from wamkit.launchers.local.isolated import run_command, run_isolated
from wamkit.launchers.local.processes import run_processes
from wamkit.launchers.workflows.arguments import sources_and_shards
from wamkit.launchers.workflows.ready_shards import check_prepare_settings
from wamkit.launchers.workflows.study_checks import check_actions, check_delays, check_evaluations, open_simulators
from wamkit.launchers.workflows.study_steps import StudyWork, queue_study, refuse_if_queued, run_share
from wamkit.pipeline.study.folder import StudyFolder, plan_as_begun
from wamkit.pipeline.study.plan import PLAN, StudyPlan, plan_study, read_plan, shared_settings
from wamkit.pipeline.study.report import write_report
from wamkit.pipeline.study.timing import time_models
from wamkit.pipeline.study.video_stage import VIDEO_STAGE, warn_of_seen_video
from wamkit.pipeline.training.extensions import check_extensions

log = logging.getLogger(__name__)


class StudyOptions(NamedTuple):
    """How a study is to run. These are the options of `wam study`."""

    steps: Sequence[str]
    parallel: int  # runs at once on this machine
    robotwin_results: str | None  # RoboTwin's eval_result folder
    cluster_file: str | None
    dry_run: bool

    @property
    def has_work(self) -> bool:
        """Whether anything is to be prepared, trained or scored, rather than only reported."""
        return bool({"prepare", "train", "eval"} & set(self.steps))


def run_study(name: str | None, data: Sequence[str], overrides: Sequence[str], out: str, options: StudyOptions) -> None:
    """Runs a study here, or queues it on Slurm. Called again, it does what is left.

    Args:
        name: A shipped study or a study file. A report of the study that `out` holds needs none.
        data: Sources to prepare, or one shard set.
        overrides: `key=value` settings for every run.
        out: The study's folder.
        options: Which steps run, and where.
    """
    folder = StudyFolder(storage.absolute(out), _choose_plan(name, overrides, out, options.has_work))
    try:
        # While a command runs, a signal is passed on to it. Between two commands there is nothing to save.
        with interruptible():
            if options.has_work:
                _do_work(folder, list(data), options)
            if not options.cluster_file:
                _finish(folder, options.steps)
    except Interrupted:
        raise Interrupted("The study is stopped. The same command goes on with it.") from None


def _choose_plan(name: str | None, overrides: Sequence[str], out: str, has_work: bool) -> StudyPlan:
    if not name and (has_work or overrides):
        raise UserError("name the study: metaworld, libero, robotwin, draws or a file")
    if has_work and is_download(out):
        raise UserError(f"a study on the Hub or the web may name code to import; go on in your own copy of {out}")
    url = storage.absolute(out)
    plan = None
    if name and storage.absolute(name) == storage.join(url, PLAN):
        plan = plan_as_begun(url, overrides)
    elif name:
        plan = plan_study(load_study(name, overrides), overrides)
    if plan and has_work:
        return plan
    if not (stored := read_plan(url)):
        raise UserError(f"{out} holds no study")
    if plan and plan != stored:
        raise UserError(f"this is not the study that last ran in {out}; run it whole, or name none to see that one")
    return stored


def _do_work(folder: StudyFolder, data: list[str], options: StudyOptions) -> None:
    shared = shared_settings(folder.plan.study, folder.plan.overrides)
    data, ready = sources_and_shards(data, shared)
    given = ready or shared.data.shard_urls
    if len(given) > 1 or (ready and data):
        raise UserError("a study takes sources or one shard set; prepare all of its sources into one --out")
    shards = storage.absolute(given[0] if given else folder.at("shards"))
    work = StudyWork(folder, shards, "train" in options.steps, "eval" in options.steps, options.robotwin_results)

    folder.check_settings(shards)
    refuse_if_queued(folder)
    if work.trains:
        for run in folder.all_runs:
            check_extensions(folder.settings(run, shards))
    if work.trains and folder.has_video_stage:
        splits = {cells[0].split: folder.plan.settings(cells[0], folder.url, shards) for cells in folder.runs.values()}
        warn_of_seen_video(folder.settings(VIDEO_STAGE, shards), splits)
    if work.evaluates:
        check_evaluations(folder)
        check_delays(folder, shards)
    sources = _sources_to_prepare(work, data, shared, options.dry_run)
    if not sources:
        _check_ready_shards(work)
    if not options.dry_run:
        folder.commit()

    if options.cluster_file:
        queue_study(work, options.cluster_file, shared, sources, options.dry_run)
        return
    if sources:
        _require(run_command(["prepare", f"--out={shards}", *sources], shared), "preparing")
        folder.check_data(shards)
    if work.evaluates and work.trains and any(map(folder.is_untrained, folder.runs)):
        check_actions(folder, ShardSet(shards).manifest.inputs.action_dim)
        _require(run_isolated(partial(open_simulators, folder)), "opening a simulator")
    if work.trains and folder.needs_video_model():
        log.info("\n== %s", VIDEO_STAGE)
        _require(run_command(["run"], folder.settings(VIDEO_STAGE, shards)), "the video stage")
    run_processes(partial(run_share, work), options.parallel)


def _sources_to_prepare(work: StudyWork, data: list[str], shared: Settings, dry_run: bool) -> list[str]:
    """Returns none if the shards hold all of `data`. Without any data, it records the study's own demos."""
    folder = work.folder
    if not data and not latest(work.shards):
        if not folder.plan.study.record or folder.started():
            raise UserError(f"give the demos, or their shards, after the study's name; {work.shards} has none")
        data = [_record_demos(folder, dry_run)]
    plans = plan_robots(data, work.shards, shared.prepare) if data else []
    if len({*robot_sets(work.shards), *(plan.out for plan in plans)}) > 1:
        raise UserError("a study scores one robot, but this data is of several; give only the sources of one")
    if not any(plan.new for plan in plans):
        return []
    if started := folder.started():
        raise UserError(f"{folder.at(started[0])} began without some of this data; give a new --out")
    return data


def _check_ready_shards(work: StudyWork) -> None:
    folder = work.folder
    study = folder.plan.study
    chosen = dotted(study.settings) | parse_overrides(folder.plan.overrides)
    check_prepare_settings(folder.settings(next(iter(folder.runs)), work.shards), chosen)
    log.info("%s: %d runs, on %s", study.title, len(folder.all_runs), work.shards)
    folder.check_data(work.shards)


def _record_demos(folder: StudyFolder, dry_run: bool) -> str:
    recording = folder.plan.study.record
    assert recording is not None
    demos = folder.at("demos")
    if storage.exists(storage.join(demos, "meta/info.json")):
        return demos
    if dry_run:
        raise UserError("the demos are recorded on this machine first; run with --only prepare and no --cluster")
    folder.commit()
    storage.remove(demos)  # An interrupted recording may have left some files.
    words = ["record", f"--out={demos}", f"--demos={recording.demos}", "--tasks", *recording.tasks]
    _require(run_command(words), "recording")
    return demos


def _require(succeeded: bool, step: str) -> None:
    if not succeeded:
        raise UserError(f"the study cannot go on, since {step} failed")


def _finish(folder: StudyFolder, steps: Sequence[str]) -> None:
    """Times the models and writes the report, and then raises if any of the `steps` is unfinished."""
    folder.forget_results()
    # The timing has its own process, so that a model which does not fit in memory cannot take the report with it.
    timing_failed = "timing" in steps and not run_isolated(partial(time_models, folder))
    if "report" in steps:
        print(write_report(folder))
    unfinished: list[str] = []
    if "train" in steps:
        unfinished += filter(folder.is_untrained, folder.runs)
    if "eval" in steps:
        unfinished += [cell.folder for run in folder.runs for cell in folder.unscored(run)]
        _ask_for_robotwin(folder)
    if timing_failed:
        unfinished.append("the timing")
    if unfinished:
        raise UserError(f"not finished: {format_list(unfinished, 3)}; see the messages above, then run this again")


def _ask_for_robotwin(folder: StudyFolder) -> None:
    for run in filter(folder.has_model, folder.runs):
        cells = [cell for cell in folder.unscored(run) if folder.plan.options(cell)["benchmark"] == "robotwin"]
        variants = [(cell.video_steps, folder.plan.options(cell).get("protocol")) for cell in cells]
        for video_steps, protocol in dict.fromkeys(variants):
            name = read_model(folder.model(run)).config.identity(None, False, video_steps)["model_id"]
            if protocol == "paper":
                name += "-paper, with `protocol: paper`"
            option = f" --video-steps {video_steps}" if video_steps else ""
            log.warning("To play in RoboTwin, and then --read: %s%s, as %s", folder.model(run), option, name)
