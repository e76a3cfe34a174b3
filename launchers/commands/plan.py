"""`wam plan`: what a run will need, before any GPU is asked for."""

import argparse
import json
import math
from contextlib import suppress
from typing import Any

from wamkit.configs.cluster import load_cluster
from wamkit.configs.errors import UserError
from wamkit.configs.gpus import GPUS, Hardware
from wamkit.configs.settings import Settings
from wamkit.launchers.commands.arguments import add_settings, distilling_settings_of, settings_of

GPUS_PER_NODE = 8  # without a cluster file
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
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, help="also estimate the time on this kind of GPU")
    parser.add_argument("--gpu-gb", type=_positive, metavar="GB", help="memory of each GPU (default: --gpu's, or 80)")
    parser.add_argument(
        "--network-gbit", type=_positive, metavar="RATE", help="Gbit/s that a node sends, over all of its adapters"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")


def run(args: argparse.Namespace) -> None:
    """Runs `wam plan` with the parsed `args`."""
    settings = settings_of(args) if args.teacher is None else distilling_settings_of(args)
    processes = settings.launch.processes or 1
    gpus_per_node = GPUS_PER_NODE
    if args.cluster:
        cluster = load_cluster(args.cluster)
        gpus_per_node = cluster.processes(settings.launch)
        processes = cluster.nodes * gpus_per_node
    if args.network_gbit and not args.gpu:
        raise UserError("--network-gbit is for the estimate of the time, which also needs --gpu, as in --gpu h100")
    hardware = Hardware(args.gpu, gpus_per_node, args.network_gbit) if args.gpu else None
    gpu_gb = args.gpu_gb or (GPUS[args.gpu].memory_gb if args.gpu else 80)
    from wamkit.launchers.workflows.training import check_ready_shards
    from wamkit.pipeline.runtime.plan import estimate

    check_ready_shards(settings)
    plan = estimate(settings, processes, gpu_gb, hardware)
    if args.json:
        print(json.dumps(plan, indent=1))
    else:
        _print_plan(plan, settings)
        if hardware:
            _print_times(plan, hardware)


def _print_plan(plan: dict[str, Any], settings: Settings) -> None:
    if plan["steps"]:
        length = f"{plan['steps']:,} steps"
    else:
        length = f"{settings.train.epochs:g} epochs (data.shards gives steps)"
    if settings.lacks_teacher:
        print("No teacher is named, so this plan is for the model that these settings describe. See --distill MODEL.")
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


def _print_times(plan: dict[str, Any], hardware: Hardware) -> None:
    network = f" and {hardware.network_gbit:g} Gbit/s a node" if hardware.network_gbit else ""
    print(f"Estimated time, from the {hardware.gpu}'s data sheet{network}. None of this is measured:")
    print(f"  {'GPUs':>4}  {'Seconds a step':<16}{'Hours in all':<16}Slowest part")
    for row in plan["estimated_times"]:
        note = "" if row["fits"] else " (these settings do not fit)"
        print(f"  {row['gpus']:>4}  {_span(row['step_s']):<16}{_span(row['run_hours']):<16}{row['slowest_part']}{note}")
    print("Only numbers of GPUs that can share train.global_batch are listed.")
    if not plan["steps"]:
        print("For the hours, give data.shards or train.steps.")
    if not hardware.network_gbit:
        print("For more than one node, give --network-gbit.")
    if changes := plan["changes_for_speed"]:
        print(f"On {plan['processes']} GPUs, this should be faster: {' '.join(changes)}")


def _span(bounds: list[float] | None) -> str:
    return " to ".join(f"{bound:g}" for bound in dict.fromkeys(bounds)) if bounds else "unknown"
