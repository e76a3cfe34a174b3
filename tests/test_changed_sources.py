"""A source that has changed gets a new version, with the windows of a fresh preparation, and little is encoded."""

import json
import shutil
from collections import Counter

import av
import h5py
import numpy as np
import pytest
from made_sources import (
    SMALL,
    edit_table,
    plain,
    run,
    stored_files,
    table_of,
    video_of,
    write_lerobot,
    write_lines,
    write_video,
)
from support import DATA

import wamkit
from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.data_prep import shards, worker
from wamkit.data_prep.encoders.tiny import HashedWords, TinyCodec
from wamkit.data_prep.shards.verify import find_damage
from wamkit.launchers.cli import main

PARTS = "prepare.part_windows=12"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def encoded(monkeypatch):
    """Counts the `windows` and `instructions` that pass through the encoders."""
    counts = Counter()
    encode_windows, embed = TinyCodec.encode_windows, HashedWords.embed

    def count_windows(self, frames, windows):
        counts["windows"] += len(windows)
        return encode_windows(self, frames, windows)

    def count_instructions(self, instructions):
        counts["instructions"] += len(instructions)
        return embed(self, instructions)

    monkeypatch.setattr(TinyCodec, "encode_windows", count_windows)
    monkeypatch.setattr(HashedWords, "embed", count_instructions)
    return counts


def contents(shard_set):
    """All that a version holds, apart from the names of its files."""
    found = [shard_set.manifest.inputs]
    for index in shard_set.indexes:
        for kind in ("windows", "text"):
            rows = range(len(index.table(kind)))
            found += [(index.label(kind, row), shard_set.fetcher.read(index.span(kind, row))) for row in rows]
        found += [index.windows.tolist(), index.episodes.tobytes(), index.lists["tasks"], index.lists["episodes"]]
        found += [index.facts, index.stored.notes, index.source.details["cut_instructions"]]
    return found


@pytest.fixture
def update(tmp_path, out, encoded):
    """Prepares again, checks the result against a fresh preparation, and returns what was encoded for it."""

    def prepare_again(sources, *settings, url=out):
        before = stored_files(url)
        encoded.clear()
        updated = run(sources, url, *settings)
        counts = dict(encoded)
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        assert contents(updated) == contents(run(sources, tmp_path / "fresh", *settings))
        assert find_damage(updated) == []
        after = stored_files(url)
        assert [path for path in before if before[path] != after[path] and "/claim" not in path] == ["/manifest.json"]
        return counts

    return prepare_again


def rewrite(demos, *arguments, **options):
    shutil.rmtree(demos)
    return write_lerobot(demos, *arguments, **options)


def remove_first_and_renumber(demos, lengths):
    for number in range(1, len(lengths)):
        for path_of in (table_of, video_of):
            path_of(demos, number).replace(path_of(demos, number - 1))
    write_lines(demos / "meta/episodes.jsonl", [{"episode_index": n, "length": x} for n, x in enumerate(lengths[1:])])


def join_videos(demos, videos, length):
    """Joins `videos` of `length` frames into a v3.0 dataset's one file, with no new encoding, as LeRobot does."""
    with av.open(next(demos.glob("videos/*/*/*.mp4")), "w") as joined:
        for number, path in enumerate(videos):
            with av.open(path) as video:
                stream = video.streams.video[0]
                target = joined.streams[0] if number else joined.add_stream_from_template(stream)
                for packet in filter(lambda packet: packet.size, video.demux(stream)):
                    offset = round(number * length / 30 / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, target
                    joined.mux(packet)


def test_adding_2_episodes_to_200_encodes_only_those(tmp_path, out, encoded, update, capsys):
    demos = write_lerobot(tmp_path / "demos", [2] * 202)
    later = [path_of(demos, number) for number in (200, 201) for path_of in (table_of, video_of)]
    held_back = {path: path.read_bytes() for path in [*later, demos / "meta/episodes.jsonl"]}
    for path in held_back:
        path.unlink()
    run(demos, out)
    assert encoded["windows"] == 400
    for path, content in held_back.items():
        path.write_bytes(content)
    assert update(demos) == {"windows": 4}
    assert "episodes added: 2 (episode 200, episode 201)" in capsys.readouterr().out


def test_episodes_are_recognised_wherever_they_lie_in_a_shared_video(tmp_path, out, update):
    apart = write_lerobot(tmp_path / "apart", [7] * 5, bf="2")
    demos = write_lerobot(tmp_path / "demos", [7] * 4, "v3.0", episodes_a_file=4)
    join_videos(demos, [video_of(apart, number) for number in (0, 1, 2, 3)], 7)
    run(demos, out)
    join_videos(demos, [video_of(apart, number) for number in (1, 3, 4, 0)], 7)
    assert update(demos) == {"windows": 7}


def test_each_kind_of_change_encodes_only_what_it_must(tmp_path, out, update, capsys, monkeypatch):
    demos = write_lerobot(tmp_path / "demos", [9, 9, 9, 9])
    write_video(video_of(demos, 3), [plain(0)] * 9)  # Its note must outlive the renumbering.
    write_video(tmp_path / "clips/a.mp4", [plain(40), plain(90)])
    sources = [demos, tmp_path / "clips"]
    first = contents(run(sources, out, PARTS))

    remove_first_and_renumber(demos, [9] * 4)
    assert update(sources, PARTS) == {"instructions": 1}  # the empty one, of a listing without tasks
    assert "episodes removed: 1 (episode 0)\n  episodes renamed or renumbered: 3" in capsys.readouterr().out

    write_video(video_of(demos, 0), [plain(30 * frame) for frame in range(8)] + [plain(7)])
    edit_table(table_of(demos, 1), action=[[2.0, 8 - frame] for frame in range(9)])
    assert update(sources, PARTS) == {"windows": 9}
    assert "other video: 1 (episode 0)\n  episodes with other values: 1 (episode 1)" in capsys.readouterr().out

    write_lines(demos / "meta/tasks.jsonl", [{"task_index": n, "task": f"do {n} " * 200} for n in (0, 1)])
    with monkeypatch.context() as patch:
        patch.setattr(worker, "load_video_encoder", lambda *_: pytest.fail("the VAE was loaded"))
        run(sources, out, PARTS)
    assert "episodes with other instructions: 3" in capsys.readouterr().out

    assert update(sources, PARTS, "prepare.sources={clips: {instruction: wave}}") == {"instructions": 1}
    with pytest.raises(UserError, match="instruction: wave there, None now"):
        run(sources, out, PARTS)
    assert shards.latest(str(out)).version == 5
    assert contents(shards.ShardSet(str(out), 1)) == first
    assert [item["instruction"] for item in wamkit.Dataset(str(out)).stream(shuffle=False)][-2:] == ["wave"] * 2


@pytest.mark.parametrize(
    ("video", "match"),
    [({"g": "2"}, "timestamp"), ({"g": "6", "bf": "2"}, "strict"), ({"x264-params": "open-gop=1:keyint=4"}, "strict")],
)
def test_a_shared_video_that_is_compressed_again_never_leaves_old_latents(tmp_path, out, update, video, match):
    demos = write_lerobot(tmp_path / "demos", [6, 7, 5, 6, 4], "v3.0", crf="35", **video)
    run(demos, out, f"prepare.match_frames={match}")
    rewrite(demos, {0: 6, 5: 7, 6: 5, 7: 6}, "v3.0", crf="35", **video)
    update(demos, f"prepare.match_frames={match}")


def test_augmented_episodes_are_encoded_again_only_if_renumbered(tmp_path, out, update):
    settings = ["prepare.augment=true", "prepare.copies=2", "prepare.stride=2", "prepare.thin=2"]
    settings.append("prepare.trust_values=true")
    demos = write_lerobot(tmp_path / "demos", [12, 12])
    run(demos, out, *settings)
    assert update(rewrite(demos, [12, 12, 8]), *settings) == {"windows": 4}
    remove_first_and_renumber(demos, [12, 12, 8])
    assert update(demos, *settings)["windows"] == 10


def write_hdf5(path, level, **storage):
    with h5py.File(path, "w") as file:
        frames = [plain(level + 5 * frame) for frame in range(20)]
        file.create_dataset("observations/images/top", data=frames, **storage)
        file["action"] = file["observations/qpos"] = np.arange(40.0).reshape(20, 2)


def write_npz(path, level):
    frames = [plain(level + 5 * frame) for frame in range(20)]
    np.savez(path, images=frames, actions=np.ones((20, 1)), states=np.ones((20, 1)), instruction="wave")


@pytest.mark.parametrize(
    ("suffix", "write", "settings"),
    [
        ("hdf5", write_hdf5, ["instruction=wave", "fps=50"]),
        ("hdf5", lambda *given: write_hdf5(*given, compression="gzip"), ["instruction=wave", "fps=50"]),
        ("mp4", lambda path, level: write_video(path, [plain(level + 5 * frame) for frame in range(20)]), []),
        ("npz", write_npz, ["reader=npz_reader:NpzReader"]),
    ],
    ids=["hdf5", "gzip", "clips", "outside reader"],
)
def test_other_formats_go_by_content_also_where_an_episode_spans_parts(tmp_path, out, update, suffix, write, settings):
    settings = [PARTS, *(f"prepare.{setting}" for setting in settings)]
    (demos := tmp_path / "demos").mkdir()
    for name, level in (("b", 20), ("c", 40)):
        write(demos / f"{name}.{suffix}", level)
    run(demos, out, *settings)
    for name, level in (("a", 60), ("c", 80)):
        write(demos / f"{name}.{suffix}", level)
    assert update(demos, *settings, "prepare.part_windows=7") == {"windows": 40}


def test_another_dataset_of_that_name_is_refused(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", [4, 4])
    run(demos, out)
    before = stored_files(out)
    with pytest.raises(UserError, match="no episode in common with demos"):
        run(rewrite(demos, {2: 4, 3: 4}), out)
    assert stored_files(out) == before
    assert run(demos, out, "prepare.sources={demos: {name: later}}").manifest.version == 2


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_shares_and_an_abandoned_attempt_on_s3_give_the_files_of_one_run(tmp_path, out, s3, processes):
    demos = write_lerobot(tmp_path / "demos", [7, 8, 9])
    for url in (out, s3):
        run(demos, url, PARTS)
    run(rewrite(demos, [7, 8, 9, 3]), s3, PARTS, share=(0, 2))
    run(rewrite(demos, [7, 8, 9, 10]), s3, PARTS, share=(1, 2))
    assert shards.latest(s3).version == 1
    run(demos, s3, PARTS)
    run(demos, out, PARTS, f"launch.processes={processes}")
    assert stored_files(s3) == stored_files(out)


def test_a_kill_within_the_commit_loses_nothing(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", [3, 4])
    run(demos, out)
    run(rewrite(demos, [3, 4, 5]), out)
    for changes_again in (False, True):
        shutil.copy(out / "versions/000001.json", out / "manifest.json")
        if changes_again:
            with pytest.raises(UserError, match="has just changed demos"):
                run(rewrite(demos, [3, 4, 5, 6]), out)
        assert run(demos, out).manifest.version == 2 + changes_again
    assert [find_damage(shards.ShardSet(str(out), version)) for version in (1, 2, 3)] == [[]] * 3


def test_damaged_latents_are_not_copied(tmp_path, out):
    demos = write_lerobot(tmp_path / "demos", [3])
    run(demos, out)
    (tar,) = out.glob("shards/*/*.tar")
    tar.write_bytes(tar.read_bytes()[:1500] + b"damage" + tar.read_bytes()[1506:])
    with pytest.raises(UserError, match="is damaged"):
        run(rewrite(demos, [3, 4]), out)


def test_an_earlier_releases_shards_gain_facts_with_no_encoding_or_else_are_encoded_again(tmp_path, encoded, capsys):
    demos = shutil.copytree(DATA / "colours_v21", tmp_path / "colours_v21")
    with_facts, without = (shutil.copytree(DATA / "shards_v1", tmp_path / name) for name in ("a", "b"))
    with pytest.raises(UserError, match="run the same `wam prepare` again"):
        shards.ShardSet(str(with_facts)).index(0).motion()
    wamkit.prepare(demos, without, load_settings("tiny", [*SMALL, "prepare.stride=16"]), add_facts=False)
    assert stored_files(without) == stored_files(DATA / "shards_v1")
    stored = run(demos, with_facts, "prepare.stride=16")
    assert (stored.manifest.version, encoded) == (2, {})
    assert stored.index(0).facts == run(demos, tmp_path / "fresh", "prepare.stride=16").index(0).facts

    lines = (demos / "meta/episodes.jsonl").read_text().splitlines()
    write_lines(demos / "meta/episodes.jsonl", map(json.loads, lines[:-1]))
    for url, windows in ((with_facts, 0), (without, 14)):
        encoded.clear()
        assert [entry.episodes for entry in run(demos, url, "prepare.stride=16").manifest.sources] == [5, 1]
        assert encoded["windows"] == windows
    assert "so all were encoded again" in capsys.readouterr().out


def test_a_run_on_the_older_version_resumes_and_a_new_one_trains_as_on_fresh_shards(tmp_path, out, small_run):
    def train(name, url):
        words = [*small_run, f"data.shards={url}", f"run.dir={tmp_path / name}", "train.steps=2", "checkpoint.every=1"]
        # A source that has changed keeps its validation episodes, which fresh shards draw anew.
        assert main(["train", *words, "data.validation_share=0"]) == 0
        return stored_files(max((tmp_path / name / "checkpoints").iterdir()))

    def weights(files):
        return [data for path, data in sorted(files.items()) if path.endswith(".safetensors")]

    demos = write_lerobot(tmp_path / "demos", [5, 6, 7, 8])
    run(demos, out)
    unbroken = weights(train("old", out))
    shutil.rmtree(max((tmp_path / "old/checkpoints").iterdir()))
    remove_first_and_renumber(demos, [5, 6, 7, 8])
    for url in (out, tmp_path / "fresh"):
        run(demos, url)
    assert weights(train("old", out)) == unbroken
    assert weights(train("new", out)) == weights(train("anew", tmp_path / "fresh")) != unbroken
