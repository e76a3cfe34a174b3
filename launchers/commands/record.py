"""`wam record`. With `--demos 40` it makes the bundled sample."""

import argparse

from wamkit.configs.errors import format_list
from wamkit.pipeline.simulators.metaworld import SAMPLE_TASKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam record` to `parser`."""
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder for the LeRobot dataset")
    parser.add_argument(
        "--tasks", nargs="+", default=SAMPLE_TASKS, metavar="TASK", help=f"(default: {format_list(SAMPLE_TASKS)})"
    )
    parser.add_argument("--demos", type=int, default=25, help="successful episodes of each task (default: 25)")
    parser.add_argument("--seed", type=int, default=0, help="chooses where the objects stand (default: 0)")


def run(args: argparse.Namespace) -> None:
    """Runs `wam record` with the parsed `args`."""
    from wamkit.pipeline.simulators.record import record

    for done in record(args.out, args.tasks, args.demos, args.seed):
        print(f"{done.task}: {done.demos} demos, {done.frames} frames, {done.failed} failed episodes left out")
    print(f"Dataset: {args.out}")
