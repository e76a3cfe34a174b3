"""`wam import FILE.pt --stats FILE.json --out DIR`."""

import argparse

from wamkit.configs.errors import UserError
from wamkit.configs.keys import parse_overrides
from wamkit.configs.load import load_settings
from wamkit.configs.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam import` to `parser`."""
    parser.add_argument("file", metavar="FILE.pt", help="a path, a URL or hf://OWNER/NAME/FILE")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as model.paradigm=latent")
    parser.add_argument("--stats", required=True, metavar="FILE.json", help="the statistics released beside it")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--config", metavar="NAME|FILE", help="a preset or YAML file with what the checkpoint omits")


def run(args: argparse.Namespace) -> None:
    """Runs `wam import` with the parsed `args`."""
    from wamkit.checkpoints.formats.fastwam_import import unrecorded
    from wamkit.launchers.workflows.importing import import_fastwam

    if args.config is None:
        raise UserError(
            "a checkpoint does not record how to run it. For a released one, add --config simplewam-libero, "
            "simplewam-robotwin, fastwam-libero or fastwam-robotwin. For another, add --config FILE.yaml, "
            f"with a `KEY: VALUE` line for each of:\n{unrecorded(Settings())}"
        )
    settings = load_settings(args.config, args.overrides)
    import_fastwam(args.file, args.stats, args.out, settings, parse_overrides(args.overrides))
    print(f"Model: {args.out}")
