"""The order in which ranks gather a checkpoint and copy it to the host."""

import json

import pytest

from wamkit.launchers.cli import main
from wamkit.pipeline.bench import checkpoint
from wamkit.pipeline.training.saver import copy_own_files


@pytest.mark.parametrize("world", [1, 2, 8, 64])
def test_every_file_is_copied_once_and_all_ranks_copy_between_the_same_two_gathers(world):
    counts = {f"file-{number}": 1 + number % 3 for number in range(75)}
    names = [f"{file}/{number}" for file, count in counts.items() for number in range(count)]
    copied, pauses = {}, set()
    for rank in range(world):
        gathered = []
        tensors = (gathered.append(name) or (name, None) for name in names)
        for file, content in copy_own_files(counts, tensors, rank, world, lambda *_: pauses.add(len(gathered))):  # noqa: B023
            assert file not in copied
            copied[file] = list(content)
        assert gathered == names, "a rank that left out a gather would hang the others"
    assert [name for file in counts for name in copied[file]] == names
    assert all(name.startswith(f"{file}/") for file in counts for name in copied[file])
    assert len(pauses) == -(-len(counts) // world)


def test_the_benchmarks_pause_covers_gathering_the_whole_checkpoint(monkeypatch, capsys):
    real, gathered = checkpoint._gather, []

    def counted(*arguments):
        return (gathered.append(tensor.nbytes) or (name, tensor) for name, tensor in real(*arguments))

    monkeypatch.setattr(checkpoint, "_gather", counted)
    assert main(["bench", "checkpoint", "--config=tiny", "--repeats=1", "launch.device=cpu"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert round(sum(gathered) / 1e9, 3) == figures["checkpoint_gb"] > 4 * figures["gb"]
