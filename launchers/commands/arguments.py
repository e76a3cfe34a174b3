"""Command-line arguments that several commands share."""

import argparse
import re
from collections.abc import Mapping

from wamkit.configs.errors import UserError
from wamkit.configs.load import KEYS, load_settings
from wamkit.configs.settings import Settings

_OVERRIDE = re.compile(r"[\w.-]+=")


def add_settings(parser: argparse.ArgumentParser, positional: str | None = None) -> None:
    """Adds `--config` and overrides. `positional` names the other words that may stand among them."""
    parser.add_argument("--config", default="tiny", metavar="NAME|FILE", help="a preset or YAML file (default: tiny)")
    metavar = f"{positional} | KEY=VALUE" if positional else "KEY=VALUE"
    parser.add_argument("words", nargs="*", metavar=metavar, help="a setting is written like train.steps=100")
    parser.set_defaults(takes_positionals=positional is not None)


def settings_of(args: argparse.Namespace) -> Settings:
    """The settings of a command. One that the user chose, and that another setting makes void, is refused."""
    return load_settings(args.config, overrides_of(args))


def check_ready_shards(args: argparse.Namespace, settings: Settings) -> None:
    """For a command that prepares nothing."""
    if keys := [key for key in settings.chosen_keys if key.startswith("prepare.")]:
        from wamkit.launchers.workflows.ready_shards import check_prepare_settings  # it loads torch

        check_prepare_settings(settings, keys)


def overrides_of(args: argparse.Namespace) -> list[str]:
    positionals = set(positionals_of(args))
    return [word for word in args.words if word not in positionals]


def positionals_of(args: argparse.Namespace) -> list[str]:
    # A bare key is left among the overrides, where its missing `=` is explained.
    words = [word for word in args.words if args.takes_positionals and not _OVERRIDE.match(word)]
    return [word for word in words if word not in KEYS]


def as_words(options: Mapping[str, object]) -> list[str]:
    """Options as a command line has them. Those that are None or False are left out."""
    words = []
    for key, value in options.items():
        if value is not None and value is not False:
            text = ",".join(value) if isinstance(value, list | tuple) else value
            words.append(f"--{key.replace('_', '-')}" + ("" if value is True else f"={text}"))
    return words


def parse_share(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not I/N with I from 0 to N − 1, such as 0/8")
    return int(match[1]), int(match[2])


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", metavar="FILE", help="queue on Slurm, as this cluster file says")
    parser.add_argument("--dry-run", action="store_true", help="with --cluster: check, and print the job scripts only")


def cluster_of(args: argparse.Namespace) -> str | None:
    if args.cluster == "":
        raise UserError("--cluster is empty; is a shell variable unset?")
    if args.dry_run and not args.cluster:
        raise UserError("--dry-run prints Slurm's job scripts, so it needs --cluster FILE; `wam plan` gives estimates")
    return args.cluster
