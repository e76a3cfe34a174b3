"""`Dataset`, by index and as a stream."""

import json
import os
import pickle

import made_shards
import pytest
import torch
from made_shards import add_source
from support import DATA
from torch.utils.data import DataLoader

from wamkit import Dataset, UserError
from wamkit.data_prep.shards import EpisodeRecord, WindowWriter, commit

DEMOS = [("push", 7), ("pull", 5), ("push", 9)]
WINDOWS = [("demos", e, f) for e, (_, n) in enumerate(DEMOS) for f in range(n)] + [("clips", 0, f) for f in range(6)]


def fill(url):
    add_source(url, "demos", DEMOS, mark=1)
    add_source(url, "clips", [("wave", 6)], mark=2, actions=False, state=False, tiles=(True, False))
    return Dataset(url)


@pytest.fixture
def dataset(tmp_path):
    return fill(tmp_path / "set")


def places(items):
    return [(item["source"], item["episode"], item["frame"]) for item in items]


def batch_places(loader):
    found = []
    for batch in loader:
        assert batch["has_actions"].tolist() == [source == "demos" for source in batch["source"]]
        assert batch["latents"][:, 2, 0, 0, 0].tolist() == batch["frame"].tolist()
        found += zip(batch["source"], batch["episode"].tolist(), batch["frame"].tolist(), strict=True)
    return found


def assert_same_items(first, second):
    for a, b in zip(first, second, strict=True):
        assert a.keys() == b.keys()
        assert all(a[key].equal(b[key]) if torch.is_tensor(a[key]) else a[key] == b[key] for key in a)


def test_an_item_holds_what_was_stored(dataset):
    assert (len(dataset), dataset.version, dataset.sources) == (27, 2, ["demos", "clips"])
    assert places(dataset) == WINDOWS
    item = dataset[9]
    assert all(item[key].equal(tensor) for key, tensor in made_shards.window(1, 1, 2, 5).items())
    assert (item["instruction"], item["text"].shape) == ("pull", (8, 4))
    assert item["text"][~item["text_is_pad"]].equal(made_shards.embedding(1, 1))
    clip = dataset[-1]
    assert (clip["frame"], clip["has_actions"], clip["has_state"]) == (5, False, False)
    assert clip["action_is_pad"].all() and clip["tile_is_filled"].tolist() == [True, False]
    for index in (27, -28):
        with pytest.raises(IndexError):
            dataset[index]
    assert (dataset.action_statistics.max, dataset.state_statistics.max) == ((1, 2, 8), (2, 8))
    assert_same_items(pickle.loads(pickle.dumps(dataset)), dataset.stream())


def test_shards_of_the_first_format_are_read_both_ways():
    dataset = Dataset(DATA / "shards_v1")
    assert dataset[4]["instruction"] == "öffne die Schublade"
    assert_same_items(dataset, dataset.stream())


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_loader_workers_give_each_window_once_after_the_parent_has_read(store, tmp_path, request):
    dataset = fill(request.getfixturevalue("s3") if store == "s3" else tmp_path / "set")
    assert_same_items(dataset, dataset.stream())
    options = {"batch_size": 4, "num_workers": 2, "timeout": 60}
    assert batch_places(DataLoader(dataset, **options)) == WINDOWS
    streams = [dataset.stream(shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    ranks = [batch_places(DataLoader(stream, **options)) for stream in streams]
    assert list(map(len, ranks)) == list(map(len, streams)) == [13, 14]
    assert sorted(ranks[0] + ranks[1]) == sorted(WINDOWS)


def test_the_order_follows_the_seed_and_the_epoch(dataset):
    first, again, other = (places(dataset.stream(shuffle=True, seed=seed, buffer=8)) for seed in (1, 1, 2))
    assert first == again != other and sorted(first) == sorted(other) == sorted(WINDOWS)
    stream = dataset.stream(shuffle=True)
    loader = DataLoader(stream, batch_size=4, num_workers=1, persistent_workers=True)
    before = batch_places(loader)
    assert batch_places(loader) == before
    stream.set_epoch(1)
    assert batch_places(loader) != before


def test_only_the_windows_of_the_version_are_streamed(dataset):
    source = made_shards.plan("long", 2)
    made_shards.write_text(dataset.url, source, ["push"])
    kept, broken = EpisodeRecord(0, "kept", "push"), EpisodeRecord(1, "broken", "push")
    with WindowWriter(dataset.url, source, 0) as part:
        made_shards.write_stretch(part, kept, 3)
        made_shards.write_stretch(part, broken, 8, range(4))
        part.close()()
    assert places(Dataset(dataset.url).stream()) == WINDOWS
    with WindowWriter(dataset.url, source, 1) as part:
        part.skip(broken, "cut short")
        part.close()()
    commit(dataset.url, made_shards.INPUTS, [source])
    assert places(Dataset(dataset.url).stream()) == [*WINDOWS, ("long", 0, 0), ("long", 0, 1), ("long", 0, 2)]
    assert places(dataset.stream()) == WINDOWS
    assert places(Dataset(dataset.url, version=1).stream()) == WINDOWS[:21]


def test_damage_is_found_both_ways(dataset, tmp_path):
    for tar in tmp_path.glob("set/shards/*/*.tar"):
        data = bytearray(tar.read_bytes())
        data[2000] ^= 1
        tar.write_bytes(data)
    for items in (dataset, dataset.stream()):
        with pytest.raises(UserError, match="is damaged"):
            next(iter(items))


def test_a_stream_takes_its_rank_from_the_process_group(dataset, tmp_path):
    torch.multiprocessing.start_processes(stream_on_rank, (dataset, tmp_path), 2, start_method="fork")
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert list(map(tuple, ranks[0] + ranks[1])) == WINDOWS and len(ranks[0]) == 13


def stream_on_rank(rank, dataset, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    (folder / f"{rank}.json").write_text(json.dumps(places(dataset.stream())))
    torch.distributed.barrier()


def test_a_stream_refuses_ranks_that_would_repeat_windows(dataset, monkeypatch):
    for arguments in ({"rank": 1}, {"rank": 2, "world_size": 2}):
        with pytest.raises(UserError, match="rank"):
            dataset.stream(**arguments)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="init_process_group"):
        dataset.stream()
