"""`wam run`: the whole job. It prepares if needed, trains and exports, here or as a chain of Slurm jobs."""

import argparse

from wamkit.configs.errors import UserError
from wamkit.launchers.commands.arguments import add_cluster, add_settings, cluster_of, positionals_of, settings_of
from wamkit.launchers.commands.prepare import prepare_or_queue


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `wam run` to `parser`."""
    add_settings(parser, "DATA")
    add_cluster(parser)
    parser.add_argument("--out", metavar="DIR", help="the model folder (default: `model` in run.dir)")
    parser.add_argument("--publish", metavar="OWNER/NAME", help="then publish the model to this private Hub repository")
    parser.add_argument("--prepare-only", action="store_true", help="stop when the shards are ready")
    parser.epilog = "DATA is sources to prepare, or shard sets (default: data.shards, or the bundled sample)."


def run(args: argparse.Namespace) -> None:
    """Runs `wam run` with the parsed `args`."""
    settings = settings_of(args)
    cluster_file = cluster_of(args)
    if args.prepare_only and (args.out or args.publish):
        raise UserError("--prepare-only makes no model for --out or --publish; data.shards says where shards go")
    from wamkit.launchers.slurm.stages import send
    from wamkit.launchers.workflows.whole_job import check_job, job_chain, plan_job, run_job

    job = plan_job(settings, args.config, positionals_of(args), args.out)
    if args.prepare_only:
        prepare_or_queue(job.sources, job.shards, job.settings, args)
        return
    # The check of a repository creates it, which a dry run must not do.
    check_job(job, None if args.dry_run else args.publish)
    if cluster_file:
        send(job_chain(job, cluster_file, args.publish), args.dry_run)
    else:
        run_job(job, args.publish)
