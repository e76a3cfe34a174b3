"""`wam prepare`: demos and action-free video to shards."""

import argparse
from collections.abc import Sequence

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.launchers.commands.arguments import (
    add_cluster,
    add_settings,
    cluster_of,
    parse_share,
    positionals_of,
    settings_of,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam prepare` to `parser`."""
    add_settings(parser, "SOURCE")
    parser.add_argument("--out", required=True, metavar="URL", help="where the shards go: a folder or s3://...")
    parser.add_argument(
        "--part", type=parse_share, metavar="I/N", help="do only share I (from 0) of N, and do not commit"
    )
    add_cluster(parser)


def run(args: argparse.Namespace) -> None:
    """Runs `wam prepare` with the parsed `args`."""
    sources = positionals_of(args)
    settings = settings_of(args)
    if not args.part:
        prepare_or_queue(sources, args.out, settings, args)
        return
    if cluster_of(args):
        raise UserError("--cluster queues every part by itself; leave out --part")
    from wamkit.launchers.workflows.preparation import prepare_share

    prepare_share(sources, args.out, settings, args.part)
    print(f"share {args.part[0]}/{args.part[1]} of {args.out} is done")


def prepare_or_queue(sources: Sequence[str], out: str, settings: Settings, args: argparse.Namespace) -> None:
    """Prepares `sources` into `out` on this machine, or queues that work if `args` has `--cluster`."""
    if not (cluster_file := cluster_of(args)):
        from wamkit.launchers.workflows.preparation import prepare

        print(prepare(sources, out, settings).summary)
        return
    from wamkit.launchers.slurm import stages

    chain = stages.new_chain(cluster_file, settings)
    if stages.add_prepare(chain, sources, out):
        stages.send(chain, args.dry_run)
    else:
        print(f"{out} holds these sources already, so no job is needed.")
