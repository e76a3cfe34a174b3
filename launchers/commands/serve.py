"""`wam serve MODEL`."""

import argparse
from functools import partial

from wamkit.configs.load import validate
from wamkit.configs.serve import ServeSettings
from wamkit.launchers.commands.arguments import add_field, add_loading, given_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam serve` to `parser`."""
    field = partial(add_field, parser, ServeSettings)
    parser.add_argument("model", metavar="MODEL", help="a model folder, run, checkpoint or Hub name")
    field("host")
    field("port", metavar="N")
    field("preset", metavar="NAME")
    field("prompt", metavar="TEXT")
    field("seed", metavar="N")
    field("cameras", metavar="A,B")
    field("camera_size", nargs=2, metavar=("HEIGHT", "WIDTH"))
    field("reset_pose", nargs=6, metavar="ANGLE")
    for name in ("max_batch", "max_clients", "max_message_mb"):
        field(name, metavar="N")
    add_loading(parser)


def run(args: argparse.Namespace) -> None:
    """Runs `wam serve` with the parsed `args`."""
    settings = validate(ServeSettings, given_fields(args, ServeSettings))
    from wamkit.launchers.workflows.model_source import ModelSource, given_options
    from wamkit.launchers.workflows.serving import serve

    serve(ModelSource(args.model, given_options(vars(args))), settings)
