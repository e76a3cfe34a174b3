"""`wam replay MODEL SOURCE --out PLOT.png`."""

import argparse
import json

from wamkit.launchers.commands.arguments import add_loading, add_settings, settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam replay` to `parser`."""
    parser.add_argument(
        "model", metavar="MODEL", help="a model folder, run, checkpoint or Hub name, or a server's ws:// address"
    )
    parser.add_argument("source", metavar="SOURCE", help="recorded demos, read as `wam prepare` reads them")
    add_settings(parser)
    parser.add_argument("--out", required=True, metavar="FILE.png", help="the plot")
    parser.add_argument("--episode", type=int, metavar="N", help="(default: the first)")
    parser.add_argument(
        "--replan", type=int, metavar="N", help="steps used of each chunk (default: 10, or all of a shorter one)"
    )
    parser.add_argument("--json", action="store_true", help="print the errors as JSON")
    add_loading(parser)


def run(args: argparse.Namespace) -> None:
    """Runs `wam replay` with the parsed `args`."""
    settings = settings_of(args)
    from wamkit.launchers.workflows.model_source import ModelSource, given_options
    from wamkit.launchers.workflows.replaying import replay_episode

    model = ModelSource(args.model, given_options(vars(args)))
    result = replay_episode(model, args.source, args.out, settings.prepare, args.episode, args.replan)
    if args.json:
        print(json.dumps({"episode": result.title, "action_names": result.names, "actions": result.errors()}, indent=1))
        return
    print(f"{result.title}\naction    rms error    max error  recorded std")
    for joint, errors in enumerate(result.errors()):
        figures = "".join(f"{value:13.4f}" for value in errors.values())
        name = f"  {result.names[joint]}" if result.names else ""
        print(f"{joint:6d}{figures}{name}")
    print(f"Plot: {args.out}")
