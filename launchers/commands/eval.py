"""`wam eval MODEL --benchmark NAME --out DIR`."""

import argparse
from typing import Any, get_args

from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EvalProtocol, EvalSettings
from wamkit.configs.load import validate
from wamkit.configs.system.signals import INTERRUPTED
from wamkit.launchers.commands.arguments import add_cluster, cluster_of, parse_share
from wamkit.launchers.commands.serve import add_loading, loading_of
from wamkit.launchers.workflows.evaluation import ModelSource, identify, play
from wamkit.pipeline.evaluation.benchmark import Benchmark
from wamkit.pipeline.evaluation.results import EvalFolder, describe, summarize
from wamkit.pipeline.simulators import robotwin
from wamkit.pipeline.simulators.libero import Libero
from wamkit.pipeline.simulators.libero_plus import LiberoPlus
from wamkit.pipeline.simulators.metaworld_benchmark import MetaWorldBenchmark

BENCHMARKS: dict[str, type[Benchmark]] = {kind.name: kind for kind in (MetaWorldBenchmark, Libero, LiberoPlus)}
READ_OPTIONS = {"trials", "tasks", "groups", "protocol"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("model", metavar="MODEL", help="a model folder, URL or Hub name, or a server's ws:// address")
    option("--benchmark", choices=[*BENCHMARKS, "robotwin"], default="metaworld", help="(default: metaworld)")
    option("--out", required=True, metavar="DIR", help="gets results.json; run again, the evaluation continues")
    option("--tasks", metavar="A,B", help="tasks, LIBERO suites or `all`")
    option("--groups", metavar="A,B", help="perturbations, or `all`")
    option("--trials", metavar="N", help="episodes of each task in each group")
    option(
        "--protocol", choices=get_args(EvalProtocol), help="paper: Simple-WAM's seeds, noise, MuJoCo and instructions"
    )
    option("--seed", metavar="N", help="of the scenes and the policy's noise (default: 0)")
    option("--replan", metavar="N", help="steps used of each chunk (default: 10)")
    option("--max-steps", metavar="N", help="end episodes sooner than the benchmark does")
    option("--videos", metavar="N", help="keep what the policy saw in N episodes, as MP4 files (default: 0)")
    option("--workers", metavar="N", help="simulators at once (default: one for each core, up to 8)")
    option("--timeout", metavar="SECONDS", help="after which a silent simulator or policy has hung (default: 600)")
    option("--same-model", action="store_true", help="continue with a server that cannot say which model it has")
    add_cluster(parser)
    option("--jobs", metavar="N", help="with --cluster: the size of the array (default: 8)")
    option("--part", type=parse_share, metavar="I/N", help="play only share I (from 0) of N, and write no results.json")
    option("--gather", action="store_true", help="play nothing, and write results.json from the episodes in --out")
    option("--read", metavar="DIR", help="for robotwin, which plays its own episodes: its eval_result folder")
    add_loading(parser)


def run(args: argparse.Namespace) -> int:
    given = {name: value for name in EvalSettings.model_fields if (value := vars(args)[name]) is not None}
    settings, model = validate(EvalSettings, given), ModelSource(args.model, loading_of(args))
    cluster = cluster_of(args)
    if sum(map(bool, (cluster, args.part, args.gather))) > 1:
        raise UserError("give only one of --cluster, --part and --gather")
    if args.jobs and not (cluster or args.part or args.gather):
        raise UserError("--jobs is the size of a Slurm array; add --cluster FILE, or use --workers on this machine")
    if args.benchmark == "robotwin" or args.read:
        if args.benchmark != "robotwin" or not args.read or given.keys() - READ_OPTIONS or cluster or args.part:
            raise UserError(
                "RoboTwin plays its own episodes; give --benchmark robotwin --read DIR, "
                "and only --trials, --tasks, --groups or --protocol"
            )
        return _read_robotwin(args, model, settings)
    benchmark = BENCHMARKS[args.benchmark](settings)
    episodes = benchmark.episodes()
    ledger = EvalFolder(args.out, identify(model, benchmark.preset_class.name) | benchmark.rules)
    if ledger.has_finished_any() and not ledger.setup["model_id"] and not args.same_model:
        raise UserError(
            f"{args.out} has episodes already, and {args.model} does not say which model it has; "
            "use a new --out, or add --same-model if it still serves the same weights"
        )
    scenes = list(dict.fromkeys(episode.scene for episode in episodes))
    if cluster:
        from wamkit.launchers.slurm import stages

        options = given | {"benchmark": args.benchmark, "out": args.out}
        stages.send(stages.eval_chain(cluster, model, options, min(settings.jobs, len(scenes))), args.dry_run)
        return 0
    index, count = args.part or (0, 1)
    mine = set(scenes[index::count])
    left = [episode for episode in episodes if episode.scene in mine and not ledger.is_finished(episode)]
    if left and not args.gather and not play(model, benchmark, left, ledger):
        return INTERRUPTED
    if args.part:
        print(f"share {index}/{count} of {args.out} is done")
    else:
        _report(ledger, summarize(benchmark, ledger))
    return 0


def _read_robotwin(args: argparse.Namespace, model: ModelSource, settings: EvalSettings) -> int:
    identity = identify(model, "plain")
    _report(EvalFolder(args.out, identity), robotwin.read_results(args.read, identity["model_id"], settings) | identity)
    return 0


def _report(ledger: EvalFolder, results: dict[str, Any]) -> None:
    ledger.write_results(results)
    print(f"{describe(results)}\nResults: {ledger.results_url}")
    if results["crashed"]:
        raise UserError("the simulator crashed in some episodes, which no rate counts; run again to retry them")
