"""`wam study STUDY [DATA] --out URL`: prepares once, trains and scores every cell, and writes the report."""

import argparse
import logging
import sys
from collections.abc import Sequence
from functools import partial

from wamkit.checkpoints.folder import read_model
from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.load import dotted, parse_overrides
from wamkit.configs.study import load_study
from wamkit.configs.system import storage
from wamkit.configs.system.signals import INTERRUPTED, on_stop_signal
from wamkit.data_prep.prepare import checked_plan
from wamkit.data_prep.shards import ShardSet, latest
from wamkit.launchers.commands.arguments import add_cluster, cluster_of, overrides_of, positionals_of
from wamkit.launchers.commands.run import holds_shards
from wamkit.launchers.local.isolated import run_command, run_isolated
from wamkit.launchers.local.processes import run_processes
from wamkit.launchers.workflows.ready_shards import check_prepare_settings
from wamkit.launchers.workflows.study_checks import check_actions, check_tests, open_simulators
from wamkit.launchers.workflows.study_steps import Work, queue, refuse_if_queued, run_share
from wamkit.pipeline.study.folder import StudyFolder, plan_as_begun
from wamkit.pipeline.study.plan import PLAN, StudyPlan, plan_study, read_plan, shared_settings
from wamkit.pipeline.study.report import write_report
from wamkit.pipeline.study.timing import time_models

log = logging.getLogger(__name__)

STEPS = ("prepare", "train", "eval", "timing", "report")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("words", nargs="*", metavar="STUDY | DATA | KEY=VALUE", help="metaworld, libero, robotwin, draws or a file")
    option("--out", required=True, metavar="URL", help="the study's folder; run again, the study continues")
    option("--only", type=_steps, default=STEPS, metavar="A,B", help=f"some of {', '.join(STEPS)}")
    option("--parallel", type=int, default=1, metavar="N", help="runs at once on this machine's CPUs (default: 1)")
    option("--read", metavar="DIR", help="for RoboTwin, which plays its own episodes: its eval_result folder")
    add_cluster(parser)
    parser.set_defaults(takes_positionals=True)
    parser.epilog = "DATA is sources to prepare, or one set of shards. Settings hold for every run."


def _steps(text: str) -> list[str]:
    for step in (steps := [step.strip() for step in text.split(",")]):
        if step not in STEPS:
            raise argparse.ArgumentTypeError(f"unknown step {step}; {suggest(step, STEPS)}")
    return steps


def run(args: argparse.Namespace) -> int:
    # Reading is done on a login node, which is no place to train or time.
    args.only = [step for step in args.only if not args.read or step in ("eval", "report")]
    out, works = storage.absolute(args.out), bool({"prepare", "train", "eval"} & set(args.only))
    if args.parallel < 1 or (cluster_of(args) and (args.parallel > 1 or args.read or not works)):
        raise UserError("--parallel is 1 or more; it, --read and a report alone are for this machine, not --cluster")
    words, overrides = positionals_of(args), overrides_of(args)
    if not words and (works or overrides):
        raise UserError("name the study: metaworld, libero, robotwin, draws or a file")
    stored = None if works else read_plan(out)
    if words and storage.absolute(words[0]) == storage.join(out, PLAN):
        plan: StudyPlan | None = plan_as_begun(out, overrides)
    else:
        plan = plan_study(load_study(words[0]), overrides) if words else stored
    if not plan or not (works or stored):
        raise UserError(f"{args.out} holds no study")
    if not works and plan != stored:
        raise UserError(
            f"this is not the study that last ran in {args.out}; run it whole, or name none to see that one"
        )
    folder = StudyFolder(out, plan)
    # While a command runs, the signal goes to it. Between two, there is nothing to save.
    with on_stop_signal(lambda: sys.exit(_stopped())):
        if works and not _work(folder, words[1:], args):
            return _stopped()
        return 0 if args.cluster else _finish(folder, args.only)


def _stopped() -> int:
    log.warning("The study is stopped. The same command goes on with it.")
    return INTERRUPTED


def _work(folder: StudyFolder, data: list[str], args: argparse.Namespace) -> bool:
    """Whether it was not stopped."""
    study = folder.plan.study
    shared = shared_settings(study, folder.plan.overrides)
    shards = storage.absolute(shared.data.shards or folder.at("shards"))
    if len(data) == 1 and not shared.data.shards and holds_shards(data[0]):
        shards = storage.absolute(data.pop())
    folder.check_settings(shards)
    refuse_if_queued(folder)
    if evaluates := "eval" in args.only:
        check_tests(folder)
    if not data and not latest(shards):
        if not study.record or folder.started():
            raise UserError(f"give the demos, or their shards, after the study's name; {shards} has none")
        if not _record(folder, args.dry_run):
            return False
        data = [folder.at("demos")]
    if data and not checked_plan(data, shards, shared.prepare).new:
        data = []
    if data and (started := folder.started()):
        raise UserError(f"{folder.at(started[0])} began without some of this data; give a new --out")
    if not data:
        chosen = dotted(study.settings) | parse_overrides(folder.plan.overrides)
        check_prepare_settings(folder.settings(next(iter(folder.runs)), shards), chosen)
        log.info("%s: %d runs, on %s", study.title, len(folder.runs), shards)
        folder.check_data(shards)
    if not args.dry_run:
        folder.commit()

    work = Work(folder, shards, "train" in args.only, evaluates, args.read)
    if args.cluster:
        queue(work, args.cluster, shared, data, args.dry_run)
        return True
    if data:
        if not _succeeded(run_command(["prepare", f"--out={shards}", *data], shared), "preparing"):
            return False
        folder.check_data(shards)
    if evaluates and work.trains and any(map(folder.is_untrained, folder.runs)):
        check_actions(folder, ShardSet(shards).manifest.inputs.action_dim)
        if not _succeeded(run_isolated(partial(open_simulators, folder)), "opening a simulator"):
            return False
    return run_processes(partial(run_share, work), args.parallel)


def _record(folder: StudyFolder, dry_run: bool) -> bool:
    recording, demos = folder.plan.study.record, folder.at("demos")
    assert recording is not None
    if storage.exists(storage.join(demos, "meta/info.json")):
        return True
    if dry_run:
        raise UserError("the demos are recorded on this machine first; run with --only prepare and no --cluster")
    folder.commit()
    storage.remove(demos)  # what an interrupted recording left
    words = ["record", f"--out={demos}", f"--demos={recording.demos}", "--tasks", *recording.tasks]
    return _succeeded(run_command(words), "recording")


def _succeeded(status: int, step: str) -> bool:
    """False if it was stopped."""
    if status not in (0, INTERRUPTED):
        raise UserError(f"the study cannot go on, since {step} failed")
    return status == 0


def _finish(folder: StudyFolder, steps: Sequence[str]) -> int:
    folder.forget_results()
    # Apart, so that a model which does not fit in memory cannot take the report with it.
    timing = run_isolated(partial(time_models, folder)) if "timing" in steps else 0
    if timing == INTERRUPTED:
        return INTERRUPTED
    if "report" in steps:
        print(write_report(folder))
    missing = [run for run in folder.runs if "train" in steps and folder.is_untrained(run)]
    missing += [cell.folder for run in folder.runs if "eval" in steps for cell in folder.unscored(run)]
    missing += ["the timing"] if timing else []
    if "eval" in steps:
        _ask_for_robotwin(folder)
    if missing:
        raise UserError(f"not finished: {format_list(missing, 3)}; see the messages above, then run this again")
    return 0


def _ask_for_robotwin(folder: StudyFolder) -> None:
    for run in filter(folder.has_model, folder.runs):
        cells = [cell for cell in folder.unscored(run) if folder.plan.options(cell)["benchmark"] == "robotwin"]
        ways = [(cell.video_steps, folder.plan.options(cell).get("protocol")) for cell in cells]
        for steps, protocol in dict.fromkeys(ways):
            name = read_model(folder.model(run)).config.identity(None, False, steps)["model_id"]
            name += "-paper, with `protocol: paper`" if protocol == "paper" else ""
            option = f" --video-steps {steps}" if steps else ""
            log.warning("To play in RoboTwin, and then --read: %s%s, as %s", folder.model(run), option, name)
