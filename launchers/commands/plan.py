"""`wam plan`: what a run will need, before any GPU is asked for."""

import argparse
import json
from typing import Any

from wamkit.configs.cluster import load_cluster
from wamkit.configs.settings import Settings
from wamkit.launchers.commands.arguments import add_settings, distilling_settings_of, settings_of

TITLES = {
    "memory_gb": "Memory on each GPU",
    "host_memory_gb": "Host memory of each process",
    "sent_gb_per_step": "Sent by each process in a step",
    "storage_gb": "Storage",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam plan` to `parser`."""
    add_settings(parser, default="tiny, or with --distill that of `wam distill`")
    parser.add_argument("--distill", dest="teacher", metavar="MODEL", help="plan `wam distill MODEL`")
    parser.add_argument("--cluster", metavar="FILE", help="take the number of GPUs from it, not from launch.processes")
    parser.add_argument("--gpu-gb", type=float, default=80, metavar="GB", help="memory of each GPU (default: 80)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    """Runs `wam plan` with the parsed `args`."""
    settings = settings_of(args) if args.teacher is None else distilling_settings_of(args)
    processes = settings.launch.processes or 1
    if args.cluster:
        cluster = load_cluster(args.cluster)
        processes = cluster.nodes * cluster.processes(settings.launch)
    from wamkit.launchers.workflows.training import check_ready_shards
    from wamkit.pipeline.runtime.plan import estimate

    check_ready_shards(settings)
    plan = estimate(settings, processes, args.gpu_gb)
    if args.json:
        print(json.dumps(plan, indent=1))
    else:
        _print_plan(plan, settings)


def _print_plan(plan: dict[str, Any], settings: Settings) -> None:
    if plan["steps"]:
        length = f"{plan['steps']:,} steps"
    else:
        length = f"{settings.train.epochs:g} epochs (data.shards gives steps)"
    print(f"{plan['parameters']:,} parameters, of which {plan['trained_parameters']:,} are trained for {length}")
    print(f"Processes: {plan['processes']}, each taking {plan['accumulation']} × {plan['micro_batch']} samples a step")
    for key, title in TITLES.items():
        print(f"{title}:")
        for name, size in plan[key].items():
            print(f"  {name.replace('_', ' '):<28}{size:>10g} GB")

    gpu = f"{plan['gpu_gb']:g} GB"
    changes = plan["changes_to_fit"]
    if changes is None:
        remedy = "larger GPUs" if settings.distills else "more GPUs, or LoRA (the lora-24gb preset)"
        print(f"No layout fits {plan['processes']} × {gpu}; use {remedy}.")
    elif changes:
        print(f"This does not fit {gpu} with a tenth to spare. It would with: {' '.join(changes)}")
    else:
        print(f"This fits {gpu}.")
