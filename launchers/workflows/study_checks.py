"""Checks a study's evaluations at its start, since otherwise their faults would show only after the training."""

from collections.abc import Iterator
from contextlib import closing

from wamkit.configs.errors import UserError
from wamkit.launchers.commands.eval import BENCHMARKS
from wamkit.pipeline.evaluation.benchmark import Benchmark
from wamkit.pipeline.study.folder import StudyFolder

# An upgrade of these moves a score no more than another seed does, and must not cost a study its finished cells.
NOT_SIMULATORS = ("wamkit", "torch", "numpy")


def benchmarks(folder: StudyFolder) -> Iterator[Benchmark]:
    """Of those evaluations that wamkit plays itself."""
    study = folder.plan.study
    tests = [study.test(column, split) for column, splits in study.columns.items() for split in splits]
    return (BENCHMARKS[test.benchmark](test) for test in tests if test.benchmark in BENCHMARKS)


def check_tests(folder: StudyFolder) -> None:
    """That their tasks exist, and that the results so far are of the same rules and simulators."""
    versions: dict[str, str] = {}
    for benchmark in benchmarks(folder):
        benchmark.episodes()
        versions |= {name: version for name, version in benchmark.versions.items() if name not in NOT_SIMULATORS}
    for cell, found in folder.scored():
        for name, version in found.get("versions", {}).items():
            if versions.get(name, version) != version:
                raise UserError(
                    f"{folder.at(cell.folder)} was played with {name} {version}, not {versions[name]}; "
                    "install that version, or give a new --out"
                )


def check_actions(folder: StudyFolder, action_dim: int) -> None:
    for benchmark in benchmarks(folder):
        benchmark.require_actions(action_dim, "the data")


def open_simulators(folder: StudyFolder) -> None:
    """It loads OpenGL, so it belongs in a process of its own."""
    for benchmark in {benchmark.name: benchmark for benchmark in benchmarks(folder)}.values():
        episode = benchmark.episodes()[0]
        with closing(benchmark.open(episode.scene)) as simulator:
            simulator.start(episode)
