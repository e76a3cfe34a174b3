"""`wam distill MODEL`: trains a one-step student and exports it, here or as a chain of Slurm jobs."""

import argparse

from wamkit.configs.errors import UserError
from wamkit.launchers.commands.arguments import add_cluster, add_settings, cluster_of, distilling_settings_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam distill` to `parser`."""
    parser.add_argument("teacher", metavar="MODEL", help="the teacher: a model folder, run, checkpoint or Hub name")
    add_settings(parser, default="distill, or distill-tiny for a model with the tiny encoders")
    add_cluster(parser)
    parser.add_argument("--out", metavar="DIR", help="the model folder (default: `model` in run.dir)")


def run(args: argparse.Namespace) -> None:
    """Runs `wam distill` with the parsed `args`."""
    cluster_file = cluster_of(args)
    settings = distilling_settings_of(args)
    if not settings.run.dir:
        raise UserError("give run.dir=URL, the folder for the student's checkpoints and model")
    from wamkit.launchers.slurm.stages import send
    from wamkit.launchers.workflows.whole_job import check_job, job_chain, plan_job, run_job

    job = plan_job(settings, "distill", [], args.out)
    check_job(job, None)
    if cluster_file:
        send(job_chain(job, cluster_file, None), args.dry_run)
    else:
        run_job(job, None)
