"""`wam fetch`: fills the Hub cache from a machine with internet."""

import argparse

from wamkit.launchers.commands.arguments import add_settings, positionals_of, settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "SOURCE")


def run(args: argparse.Namespace) -> None:
    settings = settings_of(args)
    from huggingface_hub.constants import HF_HUB_CACHE

    from wamkit.launchers.workflows.downloads import fetch_for_prepare
    from wamkit.pipeline.training.initial_weights import locate_initial_weights

    fetch_for_prepare(positionals_of(args), settings, offline=False)
    if settings.model.init:
        locate_initial_weights(settings.model.init)
    print(f"All that these settings download is in {HF_HUB_CACHE}, which compute nodes must see.")
