"""`wam replay MODEL SOURCE --out PLOT.png`."""

import argparse
import json
from contextlib import ExitStack, closing

from wamkit.configs.errors import UserError
from wamkit.launchers.commands.arguments import add_settings, settings_of
from wamkit.launchers.commands.serve import add_loading, loading_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder, URL or Hub name, or a server's ws:// address")
    parser.add_argument("source", metavar="SOURCE", help="recorded demos, read as `wam prepare` reads them")
    add_settings(parser)
    parser.add_argument("--out", required=True, metavar="FILE.png", help="the plot")
    parser.add_argument("--episode", type=int, metavar="N", help="(default: the first)")
    parser.add_argument("--replan", type=int, default=10, metavar="N", help="steps used of each chunk (default: 10)")
    parser.add_argument("--json", action="store_true", help="print the errors as JSON")
    add_loading(parser)


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args)
    if not args.out.lower().endswith(".png"):
        raise UserError(f"--out {args.out} should end in .png")

    from wamkit.pipeline.inference.client import RemotePolicy, is_address
    from wamkit.pipeline.inference.policy import Policy
    from wamkit.pipeline.inference.replay import ReplayPolicy, plot, replay

    with ExitStack() as stack:
        if is_address(args.model):
            if any(loading_of(args).values()):
                raise UserError("a server has loaded its model already; give the loading options to `wam serve`")
            remote = stack.enter_context(closing(RemotePolicy(args.model)))
            told = {name: value for name, value in remote.metadata.items() if name in ReplayPolicy._fields[1:]}
            if not told.keys() >= set(ReplayPolicy._fields[1:]) - ReplayPolicy._field_defaults.keys():
                raise UserError(f"{args.model} does not tell its cameras and sizes, as `wam serve` does")
            actor = ReplayPolicy(remote.act, **told)
        else:
            policy = Policy.from_pretrained(args.model, **loading_of(args))
            actor = ReplayPolicy(
                policy.act, policy.cameras, **policy.spec.inputs.model_dump(include=set(ReplayPolicy._fields))
            )
        result = replay(actor, args.source, settings.prepare, args.episode, args.replan)
    plot(result, args.out)
    if args.json:
        print(json.dumps({"episode": result.title, "action_names": result.names, "actions": result.errors()}, indent=1))
        return
    print(f"{result.title}\naction    rms error    max error  recorded std")
    for joint, row in enumerate(result.errors()):
        name = f"  {result.names[joint]}" if result.names else ""
        print(f"{joint:6d}" + "".join(f"{value:13.4f}" for value in row.values()) + name)
    print(f"Plot: {args.out}")
