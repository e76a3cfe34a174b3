"""`wam plan`: what a run will need, before any GPU is asked for."""

import argparse
import json

from wamkit.configs.cluster import load_cluster
from wamkit.launchers.commands.arguments import add_settings, check_ready_shards, settings_of

TITLES = {
    "memory_gb": "Memory on each GPU",
    "host_memory_gb": "Host memory of each process",
    "sent_gb_per_step": "Sent by each process in a step",
    "storage_gb": "Storage",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("--cluster", metavar="FILE", help="take the number of GPUs from it, not from launch.processes")
    parser.add_argument("--gpu-gb", type=float, default=80, metavar="GB", help="memory of each GPU (default: 80)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args)
    check_ready_shards(args, settings)
    world = settings.launch.processes or 1
    if args.cluster:
        cluster = load_cluster(args.cluster)
        world = cluster.nodes * cluster.processes(settings.launch)
    from wamkit.pipeline.runtime.plan import estimate

    plan = estimate(settings, world, args.gpu_gb)
    if args.json:
        print(json.dumps(plan, indent=1))
        return
    steps = (
        f"{plan['steps']:,} steps" if plan["steps"] else f"{settings.train.epochs:g} epochs (data.shards gives steps)"
    )
    print(f"{plan['parameters']:,} parameters, of which {plan['trained_parameters']:,} are trained for {steps}")
    print(f"Processes: {world}, each taking {plan['accumulation']} × {plan['micro_batch']} samples a step")
    for key, title in TITLES.items():
        print(f"{title}:", *(f"  {name.replace('_', ' '):<28}{gb:>10g} GB" for name, gb in plan[key].items()), sep="\n")
    if (changes := plan["changes_to_fit"]) is None:
        print(f"No layout fits {world} × {args.gpu_gb:g} GB; use more GPUs, or LoRA (the lora-24gb preset).")
    elif changes:
        print(f"This does not fit {args.gpu_gb:g} GB with a tenth to spare. It would with: {' '.join(changes)}")
    else:
        print(f"This fits {args.gpu_gb:g} GB.")
