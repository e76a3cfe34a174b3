"""`wam run`: the whole job. It prepares if needed, trains and exports, here or as a chain of Slurm jobs."""

import argparse
import re
from pathlib import PurePosixPath

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.configs.system.signals import INTERRUPTED
from wamkit.launchers.commands.arguments import (
    add_cluster,
    add_settings,
    check_ready_shards,
    cluster_of,
    positionals_of,
    settings_of,
)
from wamkit.launchers.local.placement import this_task
from wamkit.launchers.workflows.training import describe_result, train_here
from wamkit.pipeline.training.schedule import plan_batches


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "DATA")
    add_cluster(parser)
    parser.add_argument("--out", metavar="DIR", help="the model folder (default: `model` in run.dir)")
    parser.add_argument("--publish", metavar="OWNER/NAME", help="then publish the model to this private Hub repository")
    parser.add_argument("--prepare-only", action="store_true", help="stop when the shards are ready")
    parser.epilog = "DATA is sources to prepare, or one set of shards (default: data.shards, or the bundled sample)."


def run(args: argparse.Namespace) -> int:
    settings, sources = _locate(args)
    run_dir, shards = str(settings.run.dir), str(settings.data.shards)
    model = args.out or storage.join(run_dir, "model")
    if args.prepare_only:
        if args.out or args.publish:
            raise UserError("--prepare-only makes no model for --out or --publish; data.shards says where shards go")
        from wamkit.launchers.commands.prepare import prepare_or_queue

        return prepare_or_queue(sources, shards, settings, args)
    if not sources:
        check_ready_shards(args, settings)
    _check(settings, sources, model, None if args.dry_run else args.publish)
    publish = ["publish", f"--repo={args.publish}", model]

    if cluster := cluster_of(args):
        from wamkit.launchers.slurm import stages

        chain = stages.new_chain(cluster, settings)
        if args.publish and chain.cluster.offline:
            raise UserError(f"{cluster} says that nodes are offline; run `wam publish` on the login node afterwards")
        stages.add_train(chain, stages.add_prepare(chain, sources, shards) if sources else None)
        chain.stages.append(stages.Stage("export", [["export", f"--out={model}", run_dir]]))
        chain.stages += [stages.Stage("publish", [publish])] if args.publish else []
        stages.send(chain, args.dry_run)
        return 0

    from wamkit.checkpoints.export import export_model
    from wamkit.launchers.cli import main
    from wamkit.launchers.commands.prepare import prepare

    with this_task(settings.launch) as task:
        if task.tasks > 1:
            raise UserError("inside srun or torchrun, use `wam train`; `wam run --cluster FILE` queues the whole chain")
        plan_batches(settings, task.processes)
        if (sources and not prepare(sources, shards, settings)) or not train_here(settings, task):
            return INTERRUPTED
    export_model(run_dir, model)
    print(f"{describe_result(run_dir)}\nThe model is in {model}")
    return main(publish) if args.publish else 0


def _locate(args: argparse.Namespace) -> tuple[Settings, list[str]]:
    """The settings with `run.dir` and `data.shards` filled in, and the sources to prepare."""
    settings, sources = settings_of(args), positionals_of(args)
    shards = settings.data.shards
    if not sources and not shards:
        sources = ["sample"]
    # Named after the data too, so that other data never meets a finished run.
    paths = [PurePosixPath(storage.absolute(url)) for url in sources or [str(shards)] if url != "sample"]
    names = [f"{path.parent.name}-shards" if path.name == "shards" else path.name for path in paths]
    name = re.sub(r"[^\w.+-]", "_", "-".join([PurePosixPath(args.config).stem, *names]))[:150]
    run_dir = settings.run.dir or f"runs/{name}"
    if len(sources) == 1 and not shards and holds_shards(sources[0]):
        shards = sources.pop()
    located = {
        "run": settings.run.model_copy(update={"dir": run_dir}),
        "data": settings.data.model_copy(update={"shards": shards or storage.join(run_dir, "shards")}),
    }
    return settings.model_copy(update=located), sources


def holds_shards(url: str) -> bool:
    return not url.startswith("hf://") and {"shards", "manifest.json"} <= set(storage.list_names(url))


def _check(settings: Settings, sources: list[str], model: str, repo: str | None) -> None:
    """Finds now what would otherwise go wrong only after the training."""
    from wamkit.checkpoints import store
    from wamkit.checkpoints.export import check_export
    from wamkit.data_prep.prepare import checked_plan
    from wamkit.data_prep.shards import ShardSet, latest

    run_dir, shards = str(settings.run.dir), str(settings.data.shards)
    checkpoint = store.latest_checkpoint(run_dir)
    check_export(run_dir, checkpoint, model)
    if sources and (held := latest(shards)):
        plan = checked_plan(sources, shards, settings.prepare)
        named = {source.name for source in [*plan.stored, *(entry.source for entry in plan.new)]}
        used = ShardSet(shards, checkpoint.manifest.run.data_version).manifest if checkpoint else held
        found = {entry.source.name for entry in used.sources}
        if checkpoint and found != named:
            raise UserError(f"{run_dir} began on other data ({format_list(sorted(found))}); choose another run.dir")
        if extra := sorted(found - named):
            raise UserError(
                f"{shards} also holds {format_list(extra)}, which would be trained on too; "
                "name every source, give the shards in their place, or choose another data.shards"
            )
    if repo:
        from wamkit.checkpoints.publish import check_can_publish

        check_can_publish(repo)
