"""`wam export RUN --out DIR`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam export` to `parser`."""
    parser.add_argument("source", metavar="RUN", help="a run's folder, one of its checkpoints, or a model folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder, or this run's last export")
    parser.add_argument("--step", type=int, help="the checkpoint to take (default: the last)")
    parser.add_argument("--robot", metavar="NAME", help="take one robot out of a model of several (default: the whole)")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="(default: that of training)")
    parser.add_argument("--format", choices=["safetensors", "pt"], help="pt is Fast-WAM's (default: safetensors)")


def run(args: argparse.Namespace) -> None:
    """Runs `wam export` with the parsed `args`."""
    from wamkit.launchers.workflows.exporting import export, export_pt

    if args.format == "pt":
        print(export_pt(args.source, args.out, args.step, args.precision, args.robot))
    else:
        export(args.source, args.out, step=args.step, precision=args.precision, robot=args.robot)
    print(f"Model: {args.out}")
