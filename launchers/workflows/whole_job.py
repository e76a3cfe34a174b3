"""The whole job of `wam run`: prepare if needed, train, export and publish, here or as a chain of Slurm jobs."""

import re
import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from wamkit.checkpoints import store
from wamkit.checkpoints.export import check_export
from wamkit.checkpoints.publish import Release, check_can_publish, publish
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.data_prep.robots import plan_robots
from wamkit.data_prep.shards import latest
from wamkit.data_prep.shards.layout import Source, read_version, robot_sets
from wamkit.launchers.local.placement import this_task
from wamkit.launchers.slurm import stages
from wamkit.launchers.slurm.chain import Chain
from wamkit.launchers.slurm.request import Stage
from wamkit.launchers.workflows.arguments import sources_and_shards
from wamkit.launchers.workflows.exporting import export
from wamkit.launchers.workflows.preparation import prepare
from wamkit.launchers.workflows.training import check_ready_shards, train_task
from wamkit.pipeline.data.sets import open_sets
from wamkit.pipeline.training.extensions import check_extensions
from wamkit.pipeline.training.schedule import plan_batches

MAX_NAME = 150  # characters of a run's default name


class WholeJob(NamedTuple):
    """What `wam run` is to do."""

    settings: Settings  # with `run.dir` and `data.shards` set
    sources: list[str]  # to prepare; none if the shards are ready
    shards: str  # where they are prepared to
    model_dir: str

    @property
    def run_dir(self) -> str:
        """The folder for checkpoints and metrics."""
        return str(self.settings.run.dir)


def plan_job(settings: Settings, config: str, data: Sequence[str], model_dir: str | None) -> WholeJob:
    """Fills in the folders that the user did not name.

    Args:
        settings: As the user gave them.
        config: The preset or file that they came from, which names the run.
        data: Sources to prepare, and ready shard sets. Without any, it is `data.shards`, or else the bundled sample.
        model_dir: Where the model goes, if not in the run's folder.
    """
    given = settings.data.shard_urls
    data = list(data) if data or given else ["sample"]
    sources, ready = sources_and_shards(data, settings)
    if sources and len(given) > 1:
        raise UserError("data.shards lists several shard sets, so it cannot say where sources go; name them as DATA")
    run_dir = settings.run.dir or f"runs/{_run_name(config, data or given)}"
    shards = given[0] if given else storage.join(run_dir, "shards")
    urls = list(given) or ([shards, *ready] if sources else ready)
    settings = settings.replace({"run.dir": run_dir, "data.shards": urls if len(urls) > 1 else urls[0]})
    return WholeJob(settings, sources, shards, model_dir or storage.join(run_dir, "model"))


def _run_name(config: str, urls: Sequence[str]) -> str:
    """Returns a name for the config and the data together, so that each dataset gets a run of its own."""
    paths = [PurePosixPath(storage.absolute(url)) for url in urls if url != "sample"]
    names = [f"{path.parent.name}-shards" if path.name == "shards" else path.name for path in paths]
    return re.sub(r"[^\w.+-]", "_", "-".join([PurePosixPath(config).stem, *names]))[:MAX_NAME]


def check_job(job: WholeJob, repo: str | None) -> None:
    """Raises now what would otherwise go wrong only after the training, as in publishing to `repo`."""
    checkpoint = store.latest_checkpoint(job.run_dir)
    if not job.sources:
        check_ready_shards(job.settings)
    check_export(job.run_dir, checkpoint, job.model_dir)
    if job.sources:
        _check_same_sources(job, checkpoint)
    if repo:
        check_can_publish(repo)


def _check_same_sources(job: WholeJob, checkpoint: store.Checkpoint | None) -> None:
    """A run trains on all of its shard set, so that must hold the named sources and no others."""
    if not latest(job.shards):
        return
    plans = plan_robots(job.sources, job.shards, job.settings.prepare)
    new = {entry.source.name for plan in plans for entry in plan.new}
    named = new | {source.name for plan in plans for source in plan.stored}
    manifests = [read_version(url) for url in robot_sets(job.shards)]
    found = {entry.source.name for manifest in manifests for entry in manifest.sources}
    if checkpoint:
        began_on = _sources_of_run(job, checkpoint.manifest.run)
        newest = {entry.source.key for plan in plans for entry in plan.new}
        newest |= {source.key for plan in plans for source in plan.stored}
        if newest != {source.key for source in began_on}:
            raise UserError(_other_data_message(job, sorted(source.name for source in began_on)))
    elif extra := sorted(found - named):
        raise UserError(
            f"{job.shards} also holds {format_list(extra)}, which would be trained on too; "
            "name every source, give the shards in their place, or choose another data.shards"
        )


def _sources_of_run(job: WholeJob, run: store.Run) -> list[Source]:
    """Returns the sources in `job.shards`, as they were when `run` began."""
    prepared = robot_sets(storage.absolute(job.shards))
    sets = [shards for shards in open_sets(job.settings.data, run.data_version) if shards.url in prepared]
    return [entry.source for shards in sets for entry in shards.manifest.sources]


def _other_data_message(job: WholeJob, began_on: Sequence[str]) -> str:
    words = shlex.join([f"data.shards={job.shards}", f"model.init={job.run_dir}", f"run.dir={job.run_dir}-2"])
    return (
        f"{job.run_dir} began on other data ({format_list(began_on)}, as it was then); choose another run.dir.\n"
        f"To go on from its model on today's data, encoding only what has changed, add: {words}\n"
        "To go on with the run as it began, give its data.shards and run.dir, and no sources."
    )


def run_job(job: WholeJob, repo: str | None) -> None:
    """Prepares, trains and exports on this machine, publishes to `repo` if it is given, and prints each result."""
    with this_task(job.settings.launch) as task:
        if task.tasks > 1:
            raise UserError("inside srun or torchrun, use `wam train`; `wam run --cluster FILE` queues the whole chain")
        # These would fail in training too, but only after hours of preparing.
        plan_batches(job.settings, task.processes)
        check_extensions(job.settings)
        if job.sources:
            print(prepare(job.sources, job.shards, job.settings, add_facts=False).summary)
        result = train_task(job.settings, task)
    export(job.run_dir, job.model_dir)
    print(f"{result.summary}\nThe model is in {job.model_dir}")
    if robots := [robot.name for robot in store.read_run(job.run_dir).spec.robots]:
        print(f"It knows {format_list(robots)}. Choose one with --robot NAME in `wam serve`, `eval` or `export`.")
    if repo:
        print(f"Published (private): {publish(Release(job.model_dir, repo))}")


def job_chain(job: WholeJob, cluster_file: str, repo: str | None) -> Chain:
    """Returns the same steps as Slurm jobs, followed by one that publishes the model to `repo`, if that is given."""
    chain = stages.new_chain(cluster_file, job.settings)
    if repo and chain.cluster.offline:
        raise UserError(f"{cluster_file} says that nodes are offline; run `wam publish` on the login node afterwards")
    coming_inputs = stages.add_prepare(chain, job.sources, job.shards) if job.sources else None
    stages.add_train(chain, coming_inputs)
    stages.add_export(chain, job.run_dir, job.model_dir)
    if repo:
        chain.stages.append(Stage("publish", [["publish", f"--repo={repo}", job.model_dir]]))
    return chain
