"""Checks a study's evaluations at its start, since otherwise their faults would show only after the training."""

from collections.abc import Iterator
from contextlib import closing

from wamkit.configs.errors import UserError
from wamkit.pipeline.evaluation.benchmark import BENCHMARKS, Benchmark
from wamkit.pipeline.study.folder import StudyFolder

# An upgrade of these moves a score no more than another seed does, and must not cost a study its finished cells.
NOT_SIMULATORS = ("wamkit", "torch", "numpy")


def _benchmarks(folder: StudyFolder) -> Iterator[Benchmark]:
    """Yields the benchmark of each evaluation that wamkit plays itself."""
    study = folder.plan.study
    for column, splits in study.columns.items():
        for split in splits:
            options = study.test(column, split)
            if options.benchmark != "robotwin":
                yield BENCHMARKS.load(options.benchmark, "benchmark")(options)


def check_evaluations(folder: StudyFolder) -> None:
    """Raises a UserError if a task does not exist, or if earlier results are of another version of a simulator."""
    versions: dict[str, str] = {}
    for benchmark in _benchmarks(folder):
        benchmark.episodes()
        versions |= {name: version for name, version in benchmark.versions.items() if name not in NOT_SIMULATORS}
    for cell, results in folder.scored():
        for name, version in results.get("versions", {}).items():
            if versions.get(name, version) != version:
                raise UserError(
                    f"{folder.at(cell.folder)} was played with {name} {version}, not {versions[name]}; "
                    "install that version, or give a new --out"
                )


def check_delays(folder: StudyFolder, shards: str) -> None:
    """Raises a UserError if an evaluation's `delay` will be too long for the model that is trained on `shards`."""
    for run, cells in folder.runs.items():
        for cell in cells:
            options = folder.plan.study.test(cell.column, cell.split)
            if options.delay:
                options.require_max_delay(folder.settings(run, shards).model.max_delay)


def check_actions(folder: StudyFolder, action_dim: int) -> None:
    """Raises a UserError if one of the study's benchmarks does not take `action_dim` action values."""
    for benchmark in _benchmarks(folder):
        benchmark.require_actions(action_dim, "the data")


def open_simulators(folder: StudyFolder) -> None:
    """Starts one episode of each benchmark. It loads OpenGL, so it belongs in a process of its own."""
    for benchmark in {benchmark.name: benchmark for benchmark in _benchmarks(folder)}.values():
        episode = benchmark.episodes()[0]
        with closing(benchmark.open(episode.scene)) as simulator:
            simulator.start(episode)
