"""`wam train`: trains here, or queues the job on Slurm."""

import argparse

from wamkit.configs.system.signals import INTERRUPTED
from wamkit.launchers.commands.arguments import add_cluster, add_settings, check_ready_shards, cluster_of, settings_of
from wamkit.launchers.local.placement import this_task
from wamkit.launchers.workflows.training import describe_result, train_here


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add_cluster(parser)


def run(args: argparse.Namespace) -> int:
    settings = settings_of(args)
    check_ready_shards(args, settings)
    if cluster := cluster_of(args):
        from wamkit.launchers.slurm import stages

        chain = stages.new_chain(cluster, settings)
        stages.add_train(chain)
        stages.send(chain, args.dry_run)
        return 0
    with this_task(settings.launch) as task:
        if not train_here(settings, task):
            return INTERRUPTED
    if task.number == 0:
        print(describe_result(str(settings.run.dir)))
    return 0
