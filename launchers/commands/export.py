"""`wam export RUN --out DIR`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's folder, one of its checkpoints, or a model folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder, or this run's last export")
    parser.add_argument("--step", type=int, help="the checkpoint to take (default: the last)")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="(default: that of training)")
    parser.add_argument("--format", choices=["safetensors", "pt"], help="pt is Fast-WAM's (default: safetensors)")


def run(args: argparse.Namespace) -> None:
    from wamkit.checkpoints.export import export_model, find_weights
    from wamkit.checkpoints.formats.fastwam_export import export_fastwam

    if args.format == "pt":
        spec, origin, tensors, precision, _ = find_weights(args.source, args.step)
        print(export_fastwam(args.out, spec, tensors, args.precision or precision, origin.step))
    else:
        export_model(args.source, args.out, args.step, args.precision)
    print(f"Model: {args.out}")
