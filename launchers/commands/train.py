"""`wam train`: trains here, or queues the job on Slurm."""

import argparse

from wamkit.launchers.commands.arguments import add_cluster, add_settings, cluster_of, settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam train` to `parser`."""
    add_settings(parser)
    add_cluster(parser)


def run(args: argparse.Namespace) -> None:
    """Runs `wam train` with the parsed `args`."""
    settings = settings_of(args)
    from wamkit.launchers.workflows.training import check_ready_shards, train

    if cluster_file := cluster_of(args):
        from wamkit.launchers.slurm import stages

        check_ready_shards(settings)
        chain = stages.new_chain(cluster_file, settings)
        stages.add_train(chain)
        stages.send(chain, args.dry_run)
        return
    result = train(settings)
    if result.metrics:
        print(result.summary)
