"""`wam study STUDY [DATA] --out URL`: prepares once, trains and scores every cell, and writes the report."""

import argparse

from wamkit.configs.errors import UserError, suggest
from wamkit.launchers.commands.arguments import add_cluster, cluster_of, overrides_of, positionals_of

STEPS = ("prepare", "train", "eval", "timing", "report")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam study` to `parser`."""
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
    steps = [step.strip() for step in text.split(",")]
    for step in steps:
        if step not in STEPS:
            raise argparse.ArgumentTypeError(f"unknown step {step}; {suggest(step, STEPS)}")
    return steps


def run(args: argparse.Namespace) -> None:
    """Runs `wam study` with the parsed `args`."""
    from wamkit.launchers.workflows.study import StudyOptions, run_study

    # RoboTwin's results are read on a login node, which is no place to train or time.
    steps = [step for step in args.only if not args.read or step in ("eval", "report")]
    options = StudyOptions(steps, args.parallel, args.read, cluster_of(args), args.dry_run)
    is_for_this_machine = args.parallel > 1 or args.read or not options.has_work
    if args.parallel < 1 or (options.cluster_file and is_for_this_machine):
        raise UserError("--parallel is 1 or more; it, --read and a report alone are for this machine, not --cluster")
    words = positionals_of(args)
    run_study(words[0] if words else None, words[1:], overrides_of(args), args.out, options)
