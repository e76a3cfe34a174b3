"""`wam settings [PREFIX]` describes the settings, and with `--config` or overrides shows their values."""

import argparse
import shutil
import textwrap
from collections.abc import Iterable

from wamkit.configs import reference
from wamkit.configs.errors import UserError, suggest
from wamkit.configs.keys import KEYS, require_known_key
from wamkit.configs.load import DEFAULT_CONFIG, load_settings
from wamkit.configs.settings import Settings

_TOPICS = ("presets", *reference.OTHER_SETTINGS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam settings` to `parser`."""
    parser.add_argument(
        "words",
        nargs="*",
        metavar="PREFIX | KEY=VALUE",
        help=f"the start of the keys to show, such as train or train.lr, or one of {', '.join(_TOPICS)}",
    )
    parser.add_argument("--config", metavar="NAME|FILE", help="show the values that this preset or YAML file gives")
    parser.add_argument("--markdown", action="store_true", help="print the whole reference page, docs/settings.md")


def run(args: argparse.Namespace) -> None:
    """Prints the settings that `args` asks for."""
    overrides = [word for word in args.words if "=" in word]
    prefixes = [word for word in args.words if "=" not in word]
    shows_values = args.config is not None or bool(overrides)
    if args.markdown:
        if args.words or shows_values:
            raise UserError("--markdown prints the whole reference page, and takes nothing else")
        print(reference.markdown_page(), end="")
    elif any(prefix in _TOPICS for prefix in prefixes):
        if len(prefixes) > 1 or shows_values:
            raise UserError(f"`wam settings` takes each of {', '.join(_TOPICS)} alone, with no --config or other words")
        _print_topic(prefixes[0])
    elif shows_values:
        config = DEFAULT_CONFIG if args.config is None else args.config
        _print_values(_keys_under(prefixes), load_settings(config, overrides))
    else:
        keys = _keys_under(prefixes)
        print(_wrap(reference.ABOUT_DEFAULTS), end="\n\n")
        _print_entries(entry for entry in reference.run_entries() if entry.key in keys)
        if not prefixes:
            print(f"More: `wam settings TOPIC`, for {', '.join(_TOPICS)}.")


def _keys_under(prefixes: list[str]) -> list[str]:
    """Returns the keys that begin with one of `prefixes`, or all keys if there are no prefixes."""
    for prefix in prefixes:
        if any(key.startswith(prefix) for key in KEYS):
            continue
        if "." in prefix or any(key.endswith(f".{prefix}") for key in KEYS):
            require_known_key(prefix)
        raise UserError(f"no setting begins with {prefix}; {suggest(prefix, [*Settings.model_fields, *_TOPICS])}")
    return [key for key in KEYS if not prefixes or key.startswith(tuple(prefixes))]


def _print_topic(topic: str) -> None:
    if topic == "presets":
        _print_summaries(reference.preset_summaries())
        print("\n`wam settings --config NAME` shows the values that a preset gives.")
        return
    _print_entries(reference.other_entries(topic))
    if topic == "study":
        print("wamkit's own studies:")
        _print_summaries(reference.study_summaries())


def _print_summaries(summaries: dict[str, str]) -> None:
    column = max(map(len, summaries)) + 2
    for name, summary in summaries.items():
        print(_wrap(summary, first=name.ljust(column)))


def _print_entries(entries: Iterable[reference.Entry]) -> None:
    for entry in entries:
        default = f"default: {entry.default}" if entry.default else "no default"
        print(f"{entry.key} ({entry.type}; {default})")
        print(_wrap(entry.description, first="    "))
        if entry.presets:
            uses = [f"{value} in {', '.join(names)}" for value, names in entry.presets.items()]
            print(_wrap(f"Presets: {'; '.join(uses)}", first="    "))
        print()


def _print_values(keys: list[str], settings: Settings) -> None:
    """Prints a `key: value` line for each of `keys`, as a settings file has them."""
    values = reference.format_values(settings)
    defaults = reference.format_values(Settings())
    for key in keys:
        comment = "" if values[key] == defaults[key] else f"  # default: {defaults[key]}"
        print(f"{key}: {values[key]}{comment}")


def _wrap(text: str, first: str = "") -> str:
    """Returns `text` wrapped to the terminal. Its first line begins with `first`, and the others line up with it."""
    width = min(max(shutil.get_terminal_size().columns, 60), 120)
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False)
