"""`wam eval MODEL --benchmark NAME --out DIR`."""

import argparse
from functools import partial
from typing import Any, get_args

from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EvalProtocol, EvalSettings
from wamkit.configs.system import storage
from wamkit.launchers.commands.arguments import (
    add_cluster,
    add_field,
    add_loading,
    cluster_of,
    given_fields,
    parse_share,
)
from wamkit.launchers.workflows.evaluation import ROBOTWIN_USAGE, EpisodesCrashed, Evaluation, evaluate, read_robotwin
from wamkit.launchers.workflows.model_source import given_options
from wamkit.pipeline.evaluation.benchmark import BENCHMARKS
from wamkit.pipeline.evaluation.results import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam eval` to `parser`."""
    option = parser.add_argument
    field = partial(add_field, parser, EvalSettings)
    benchmarks = f"{', '.join(BENCHMARKS.names())}, robotwin, or module:Name (default: metaworld)"
    option("model", metavar="MODEL", help="a model folder, run, checkpoint or Hub name, or a server's ws:// address")
    option("--benchmark", default="metaworld", metavar="NAME", help=benchmarks)
    option("--out", required=True, metavar="DIR", help="gets results.json; run again, the evaluation continues")
    field("tasks", metavar="A,B")
    field("groups", metavar="A,B")
    field("protocol", choices=get_args(EvalProtocol))
    for name in ("trials", "seed", "replan", "delay", "max_steps", "videos", "workers"):
        field(name, metavar="N")
    field("timeout", metavar="SECONDS")
    option("--same-model", action="store_true", help="continue with a server that cannot say which model it has")
    add_cluster(parser)
    field("jobs", metavar="N")
    option("--part", type=parse_share, metavar="I/N", help="play only share I (from 0) of N, and write no results.json")
    option("--gather", action="store_true", help="play nothing, and write results.json from the episodes in --out")
    option("--read", metavar="DIR", help="for robotwin, which plays its own episodes: its eval_result folder")
    add_loading(parser)


def run(args: argparse.Namespace) -> None:
    """Runs `wam eval` with the parsed `args`."""
    options = given_options(vars(args)) | given_fields(args, EvalSettings)
    cluster_file = cluster_of(args)
    modes = sum(map(bool, (cluster_file, args.part, args.gather)))
    if modes > 1:
        raise UserError("give only one of --cluster, --part and --gather")
    if args.jobs and not modes:
        raise UserError("--jobs is the size of a Slurm array; add --cluster FILE, or use --workers on this machine")
    if args.read and (args.benchmark != "robotwin" or cluster_file or args.part):
        raise UserError(ROBOTWIN_USAGE)

    open_evaluation = partial(Evaluation, args.model, args.benchmark, args.out, options, args.same_model)
    try:
        if args.read:
            _print(read_robotwin(args.model, args.read, args.out, options), args.out)
        elif cluster_file:
            _queue(open_evaluation(), cluster_file, options, args)
        elif args.part:
            open_evaluation().play(args.part)
            print(f"share {args.part[0]}/{args.part[1]} of {args.out} is done")
        elif args.gather:
            _print(open_evaluation().write_results(), args.out)
        else:
            _print(evaluate(args.model, args.benchmark, out=args.out, same_model=args.same_model, **options), args.out)
    except EpisodesCrashed as error:
        _print(error.results, args.out)
        raise


def _queue(evaluation: Evaluation, cluster_file: str, options: dict[str, Any], args: argparse.Namespace) -> None:
    from wamkit.launchers.slurm import stages

    jobs = min(evaluation.settings.jobs, len(evaluation.scenes))
    options = options | {"benchmark": args.benchmark, "out": args.out, "jobs": jobs}
    stages.send(stages.eval_chain(cluster_file, evaluation.model, options), args.dry_run)


def _print(results: dict[str, Any], out: str) -> None:
    print(f"{describe(results)}\nResults: {storage.join(out, 'results.json')}")
