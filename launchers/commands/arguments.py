"""Command-line arguments that several commands share."""

import argparse
import re
from typing import Any, get_args

from pydantic import BaseModel

from wamkit.configs.errors import UserError
from wamkit.configs.keys import KEYS
from wamkit.configs.load import DEFAULT_CONFIG, load_settings
from wamkit.configs.settings import Settings
from wamkit.configs.train import AttentionBackend

_OVERRIDE = re.compile(r"[\w.-]+=")


def add_settings(parser: argparse.ArgumentParser, positional: str | None = None, default: str | None = None) -> None:
    """Adds `--config` and overrides.

    Args:
        parser: The command's parser.
        positional: Names the other words that may stand among the overrides.
        default: Describes the preset that the command chooses by itself. With it, an absent `--config` is None.
    """
    meaning = f"a preset or YAML file (default: {default or DEFAULT_CONFIG})"
    parser.add_argument("--config", default=None if default else DEFAULT_CONFIG, metavar="NAME|FILE", help=meaning)
    metavar = f"{positional} | KEY=VALUE" if positional else "KEY=VALUE"
    meaning = "a setting is written like train.steps=100; `wam settings` lists them all"
    parser.add_argument("words", nargs="*", metavar=metavar, help=meaning)
    parser.set_defaults(takes_positionals=positional is not None)


def settings_of(args: argparse.Namespace) -> Settings:
    """Returns the settings that `--config` and the overrides give."""
    return load_settings(DEFAULT_CONFIG if args.config is None else args.config, overrides_of(args))


def distilling_settings_of(args: argparse.Namespace) -> Settings:
    """Returns the settings with which the command line would distil the model `args.teacher`."""
    from wamkit.launchers.workflows.distilling import default_config, student_settings  # It imports torch.

    config = default_config(args.teacher) if args.config is None else args.config
    settings = load_settings(config, overrides_of(args))
    if not settings.data.shards:
        raise UserError(f"give data.shards=URL, the data that {args.teacher} was trained on")
    return student_settings(args.teacher, settings)


def overrides_of(args: argparse.Namespace) -> list[str]:
    """Returns the `key=value` words of a command line."""
    positionals = set(positionals_of(args))
    return [word for word in args.words if word not in positionals]


def positionals_of(args: argparse.Namespace) -> list[str]:
    """Returns the words of a command line that are no overrides, such as its sources."""
    if not args.takes_positionals:
        return []
    # A bare key is left among the overrides, where its missing `=` is explained.
    return [word for word in args.words if not _OVERRIDE.match(word) and word not in KEYS]


def add_field(parser: argparse.ArgumentParser, settings: type[BaseModel], name: str, **options: Any) -> None:
    """Adds the field `name` of `settings` as an option, with the field's description and default as its help."""
    field = settings.model_fields[name]
    meaning = " ".join(str(field.description).split()).replace("%", "%%")
    if field.default not in (None, ()):
        meaning += f" (default: {field.default})"
    parser.add_argument(f"--{name.replace('_', '-')}", help=meaning, **options)


def given_fields(args: argparse.Namespace, settings: type[BaseModel]) -> dict[str, Any]:
    """Returns those fields of `settings` that the command line has set."""
    values = vars(args)
    return {name: values[name] for name in settings.model_fields if values[name] is not None}


def add_loading(parser: argparse.ArgumentParser) -> None:
    """Adds the options of `Policy.from_pretrained`."""
    option = parser.add_argument_group("loading the model").add_argument
    option("--revision", help="the branch, tag or commit of a Hub model")
    option("--robot", metavar="NAME", help="the robot to act as, for a model of several")
    option("--device", help="(default: cuda if there is one)")
    option("--text-device", metavar="DEVICE", help="cpu keeps the 11 GB text encoder off the GPU")
    option("--precision", choices=["fp32", "bf16", "fp8"], help="(default: as stored)")
    option("--attention", choices=get_args(AttentionBackend), help="the attention kernels on a GPU (default: auto)")
    option("--video-steps", type=int, metavar="N", help="video passes for each chunk (default: as stored)")
    option("--action-steps", type=int, metavar="N", help="denoising steps for each chunk (default: as stored)")
    option("--encoders", metavar="DIR", help="a folder that stands in for the encoders' Hub name")
    option("--clip", action="store_true", help="hold actions to the range seen in training")
    option("--allow-padding", action="store_true", help="for a model trained on frames with black bars")


def add_cluster(parser: argparse.ArgumentParser) -> None:
    """Adds `--cluster` and `--dry-run`."""
    parser.add_argument("--cluster", metavar="FILE", help="queue on Slurm, as this cluster file says")
    parser.add_argument("--dry-run", action="store_true", help="with --cluster: check, and print the job scripts only")


def cluster_of(args: argparse.Namespace) -> str | None:
    """Returns the cluster file, or None for a command that is to run on this machine."""
    if args.cluster == "":
        raise UserError("--cluster is empty; is a shell variable unset?")
    if args.dry_run and not args.cluster:
        raise UserError("--dry-run prints Slurm's job scripts, so it needs --cluster FILE; `wam plan` gives estimates")
    return args.cluster


def parse_share(text: str) -> tuple[int, int]:
    """Returns I and N of a `--part I/N`."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not I/N with I from 0 to N − 1, such as 0/8")
    return int(match[1]), int(match[2])
