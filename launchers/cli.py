"""The `wam` command. It imports only the command that was asked for, so that help comes at once."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

from wamkit.configs.errors import suggest
from wamkit.configs.system.machine import spin_less_if_busy
from wamkit.configs.system.processes import exit_quickly
from wamkit.launchers.local.exit_status import report_errors

COMMANDS = {
    "run": "prepare if needed, train and export, here or as a chain of Slurm jobs",
    "prepare": "turn demos and action-free video into shards",
    "inspect": "describe a source, shard set, run or model",
    "settings": "list the settings and the presets, with their defaults and descriptions",
    "plan": "estimate memory, communication, steps and storage, without a GPU",
    "fetch": "download the weights and data that some settings need",
    "train": "train, or resume training",
    "distill": "make a model that takes one action step from one that takes several",
    "export": "write a model folder from a checkpoint",
    "import": "turn a released Fast-WAM or Simple-WAM checkpoint into a model folder",
    "publish": "send a model folder to the Hugging Face Hub",
    "serve": "offer a policy to robots over openpi's WebSocket protocol",
    "replay": "plot a policy's actions against those of a recorded episode",
    "eval": "score a policy in closed loop, in a simulator",
    "study": "compare the paradigms on the paper's three axes, and write a report",
    "bench": "measure speed on this machine",
    "record": "record scripted Meta-World demos, such as the bundled sample",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, or else in `sys.argv`, and returns its exit status."""
    listing = "\n".join(f"  {name:<9}{summary}" for name, summary in COMMANDS.items())
    top = argparse.ArgumentParser(
        prog="wam",
        usage="wam COMMAND [ARGUMENTS]",
        description=f"Train world action models.\n\ncommands:\n{listing}",
        epilog="`wam COMMAND --help` describes a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"wamkit {version('wamkit')}")
    top.add_argument("command", metavar="COMMAND", help=argparse.SUPPRESS)
    words = list(sys.argv[1:] if argv is None else argv)
    name = top.parse_args(words[:1] or ["--help"]).command
    if name not in COMMANDS:
        top.error(f"unknown command {name}; {suggest(name, COMMANDS)}")

    if argv is None:  # Otherwise the process is a caller's own.
        exit_quickly()
    if name in ("run", "train", "distill"):
        spin_less_if_busy()
    command = importlib.import_module(f"wamkit.launchers.commands.{name}")
    parser = argparse.ArgumentParser(prog=f"wam {name}", description=COMMANDS[name], allow_abbrev=False)
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(words[1:])
    return report_errors(lambda: command.run(args))
