"""`wam replay MODEL SOURCE --out PLOT.png --video FUTURE.mp4`."""

import argparse
import json
from typing import Any

from wamkit.launchers.commands.arguments import add_loading, add_settings, settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam replay` to `parser`."""
    parser.add_argument(
        "model", metavar="MODEL", help="a model folder, run, checkpoint or Hub name, or a server's ws:// address"
    )
    parser.add_argument("source", metavar="SOURCE", help="recorded demos, read as `wam prepare` reads them")
    add_settings(parser)
    parser.add_argument("--out", metavar="FILE.png", help="a plot of the recorded and the predicted actions")
    parser.add_argument("--video", metavar="FILE.mp4|gif", help="a video of the real future beside the imagined one")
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
    result, future = replay_episode(
        model, args.source, settings.prepare, number=args.episode, replan=args.replan, out=args.out, video=args.video
    )
    if args.json:
        report: dict[str, Any] = {"episode": result.title, "action_names": result.names, "actions": result.errors()}
        if future:
            report["future"] = future.errors()
        print(json.dumps(report, indent=1))
        return
    print(f"{result.title}\naction    rms error    max error  recorded std")
    for joint, errors in enumerate(result.errors()):
        figures = "".join(f"{value:13.4f}" for value in errors.values())
        name = f"  {result.names[joint]}" if result.names else ""
        print(f"{joint:6d}{figures}{name}")
    if future:
        print(f"{future.summary}\nVideo: {args.video}")
    if args.out:
        print(f"Plot: {args.out}")
