"""`wam fetch`: fills the Hub cache from a machine with internet."""

import argparse

from wamkit.launchers.commands.arguments import add_settings, positionals_of, settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam fetch` to `parser`."""
    add_settings(parser, "SOURCE")


def run(args: argparse.Namespace) -> None:
    """Runs `wam fetch` with the parsed `args`."""
    settings = settings_of(args)
    from huggingface_hub.constants import HF_HUB_CACHE

    from wamkit.launchers.workflows.downloads import fetch_all

    fetch_all(positionals_of(args), settings)
    print(f"All that these settings download is in {HF_HUB_CACHE}, which compute nodes must see.")
