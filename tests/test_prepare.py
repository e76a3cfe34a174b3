"""Parts, resuming, several sources and other stores. What each reader gives is in test_source_*.py."""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePath

import numpy as np
import psutil
import pytest
import torch
from made_sources import (
    CAMERA,
    SMALL,
    assert_is_made_lerobot,
    cut_short,
    edit_table,
    pictures,
    plain,
    run,
    stored_files,
    table_of,
    video_of,
    windows,
    write_lerobot,
    write_video,
)
from servers import daemon, wait_for
from support import DATA, WAM
from wan_folders import make_wan_encoders

from wamkit.configs.errors import UserError
from wamkit.configs.load import load_settings
from wamkit.configs.prepare import PrepareSettings
from wamkit.configs.system import storage
from wamkit.configs.system.signals import INTERRUPTED
from wamkit.data_prep import windows as cutting
from wamkit.data_prep.encoders import fetch_encoders, load_video_encoder
from wamkit.data_prep.images import tile_images
from wamkit.data_prep.robots import plan_robots
from wamkit.data_prep.sources import describe_source, fetch_source, find_sources
from wamkit.data_prep.sources import folder as folders
from wamkit.launchers.cli import main

LENGTHS = [30, 31, 32, 33]
PARTS = "prepare.part_windows=40"


@pytest.fixture
def demos(tmp_path):
    return write_lerobot(tmp_path / "demos", LENGTHS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return str(tmp_path / "store") if request.param == "disk" else request.getfixturevalue("s3")


def tars(out):
    return {path.name: path.stat().st_mtime_ns for path in out.glob("shards/*/*.tar")}


def test_shares_and_processes_give_the_shards_of_one_run(demos, out, store):
    sources = [demos, write_lerobot(out.with_name("more"), [9], "v3.0")]
    run(sources, out, PARTS)
    run(sources, store, PARTS, share=(1, 3))
    run(sources, store, PARTS, share=(0, 3))
    assert not storage.exists(f"{store}/manifest.json")
    run(sources, store, PARTS, *(["launch.processes=2"] if storage.is_local(store) else []))
    assert stored_files(store) == stored_files(out)


def test_the_shares_cover_every_part_once(demos, out):
    seen = {}
    for share in range(3):
        run(demos, out, PARTS, share=(share, 3))
        assert seen.items() < tars(out).items()
        seen = tars(out)
    assert_is_made_lerobot(run(demos, out, PARTS), LENGTHS)
    assert tars(out) == seen


@pytest.mark.parametrize("kills", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_killing_at_random_moments_changes_nothing(store, out, tmp_path, kills):
    # Enough that an idle machine still has work left for the last kill.
    demos = write_lerobot(tmp_path / "demos", [100] * 24 * kills, "v3.0")
    settings = [*SMALL, "prepare.part_windows=100", f"launch.processes={min(kills, 2)}"]
    run(demos, out, *settings)
    moments = random.Random(kills)

    def count_parts():
        return sum(len(storage.list_names(f"{store}/parts/{key}")) for key in storage.list_names(f"{store}/parts"))

    for _ in range(kills):
        before = max(2, count_parts())
        with daemon([*WAM, "prepare", demos, "--out", store, *settings], tmp_path / "log") as process:
            wait_for(lambda: count_parts() > before or process.poll() is not None)  # noqa: B023
            time.sleep(moments.uniform(0, 0.1))
        assert process.returncode == -signal.SIGKILL, (tmp_path / "log").read_text()
    run(demos, store, *settings)
    assert stored_files(store) == stored_files(out)


def test_a_stop_signal_ends_it_in_good_order(out):
    command = [*WAM, "prepare", "sample", "--out", out, "prepare.part_windows=50"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: tars(out))
        process.send_signal(signal.SIGUSR2)
        assert "the same command goes on" in process.communicate(timeout=60)[1]
    assert process.returncode == INTERRUPTED
    assert not (out / "manifest.json").exists()


def test_mending_a_file_redoes_only_the_parts_that_read_it(demos, out, tmp_path, capsys):
    whole = video_of(demos, 2).read_bytes()
    cut_short(video_of(demos, 2))
    assert main(["prepare", str(demos), "--out", str(out), *SMALL, PARTS]) == 1
    assert f"wam: demos, episode 2: videos/chunk-000/{CAMERA}/episode_000002.mp4" in capsys.readouterr().err
    assert not (out / "manifest.json").exists()
    (first, _), second = before = sorted(tars(out).items())
    video_of(demos, 2).write_bytes(whole)
    edit_table(table_of(demos, 0), **{"observation.state": [[7.0]] * 30})
    assert windows(run(demos, out, PARTS))[0]["state"] == 7
    assert second in tars(out).items()
    assert tars(out)[first] != dict(before)[first]
    run(demos, tmp_path / "clean", PARTS)
    assert stored_files(out) == stored_files(tmp_path / "clean")


def test_an_unfinished_source_that_gained_a_clip_leaves_no_stale_shards(tmp_path, out):
    write_video(tmp_path / "clips/b.mp4", [plain(0)] * 5)
    run(tmp_path / "clips", out, share=(0, 1))
    with pytest.raises(UserError, match="stride: 1 there, 2 now"):
        run(tmp_path / "clips", out, "prepare.stride=2")
    write_video(tmp_path / "clips/a.mp4", [plain(255)] * 5)
    run(tmp_path / "clips", out)
    run(tmp_path / "clips", tmp_path / "clean")
    assert stored_files(out) == stored_files(tmp_path / "clean")


@pytest.mark.parametrize("large", [False, True])
def test_a_source_that_changed_is_noticed_and_one_that_moved_is_not(demos, out, tmp_path, monkeypatch, large):
    if large:
        monkeypatch.setattr(folders, "HASHED_BYTES", 0)
    os.utime(table_of(demos, 1), (0, 0))
    run(demos, out)
    moved = shutil.copytree(demos, tmp_path / "moved/demos", copy_function=shutil.copy2 if large else shutil.copy)
    assert run(moved, out).manifest.version == 1
    table_of(demos, 1).write_bytes(table_of(demos, 1).read_bytes().replace(b"parquet-cpp", b"PARQUET-CPP"))
    assert run(demos, out).manifest.version == 2


def test_adding_a_source_leaves_the_rest_alone(demos, out, tmp_path):
    run(demos, out)
    before, times = stored_files(out), tars(out)
    write_video(tmp_path / "clips/a.mp4", [plain(0)] * 5)
    manifest = run([demos, tmp_path / "clips"], out, "prepare.instruction=wave").manifest
    assert (manifest.version, [stored.windows for stored in manifest.sources]) == (2, [126, 5])
    after = stored_files(out)
    assert [path for path in before if before[path] != after[path]] == ["/manifest.json"]
    assert times.items() < tars(out).items()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tile_width=64", "tiles: "),
        ("prompt=do {task}", "prompt: "),
        ("stride=2", "stride: 1 there, 2 now"),
        ("state=none", "state: "),
        ("match_frames=timestamp", "match_frames: strict there"),
        ("fps=10", "the data runs at 30; leave it out. Demos are never resampled"),
        ("resize_first=8,8", "resize_first: None there"),
        ("tile_width=40", "multiples of 32"),
        ("sources={demo: {stride: 2}}", "did you mean demos"),
    ],
)
def test_other_settings_are_refused_without_writing(demos, out, setting, message):
    run(demos, out)
    before = stored_files(out)
    with pytest.raises(UserError, match=message):
        plan_robots([str(demos)], str(out), load_settings("tiny", [*SMALL, f"prepare.{setting}"]).prepare)
    assert stored_files(out) == before


def test_a_sources_own_settings_add_to_the_common_ones_also_when_saved_and_read_again(demos):
    settings = load_settings(
        "tiny", ["prepare.stride=4", "prepare.task=a", "prepare.sources={demos: {task: b}}"]
    ).prepare
    for version in (settings, type(settings).model_validate_json(settings.model_dump_json())):
        (dataset,) = find_sources([str(demos)], version)
        assert (dataset.settings.stride, dataset.settings.task) == (4, "b")


def test_sources_get_distinct_names(tmp_path, out):
    for length, name in enumerate(("a/train", "b/train", "suites/one", "suites/two"), 1):
        write_lerobot(tmp_path / name, [length])
    sources = [tmp_path / name for name in ("a/train", "b/train", "suites")]
    with pytest.raises(UserError, match="several sources are named x"):
        run(sources, out, "prepare.name=x")
    with pytest.raises(UserError, match="given twice"):
        run([*sources, tmp_path / "suites/one"], out)
    assert [stored.source.name for stored in run(sources, out).manifest.sources] == ["a/train", "b/train", "one", "two"]


def test_a_source_that_is_found_under_another_name_is_not_stored_twice(tmp_path, out):
    first, second = write_lerobot(tmp_path / "a/train", [3]), write_lerobot(tmp_path / "b/train", [4])
    run(first, out)
    for sources in ([first, second], [second, first]):
        assert [stored.source.name for stored in run(sources, out).manifest.sources] == ["train", "b/train"]
    with pytest.raises(UserError, match="has the same files as train"):
        run(first, out, "prepare.name=again")


def test_notes_and_pictures_added_to_a_source_do_not_change_it(demos, out, tmp_path):
    write_video(tmp_path / "clips/a.mp4", [plain(0)])
    run([demos, tmp_path / "clips"], out)
    for path in (demos / "window.png", tmp_path / "clips/notes.txt"):
        path.write_text("later")
    assert run([demos, tmp_path / "clips"], out).manifest.version == 1


def test_an_empty_word_is_not_the_working_directory(demos, out, monkeypatch):
    monkeypatch.chdir(demos)
    for source, url in (("", out), (demos, "")):
        with pytest.raises(UserError, match="is empty"):
            run(source, url)


def test_no_source_is_named_after_its_bucket(s3):
    storage.locate(s3)[0].mkdir("private-lab")
    for url in ("s3://private-lab/train/a.mp4", f"{s3}/train/a.mp4"):
        storage.write_bytes(url, b"not opened")
    assert [dataset.name for dataset in find_sources(["s3://private-lab"], PrepareSettings())] == ["dataset"]
    both = find_sources(["s3://private-lab/train", f"{s3}/train"], PrepareSettings())
    assert [dataset.name for dataset in both] == ["train", f"{s3.rpartition('/')[2]}/train"]


def test_what_is_no_source_is_named(tmp_path, out, demos):
    storage.write_bytes(f"{tmp_path}/packed/robotwin2.0.tar.gz.part-00", b"")
    with pytest.raises(UserError, match=r"(?s)nowhere does not exist.*part-00.*unpack them"):
        run([tmp_path / "nowhere", tmp_path / "packed"], out)
    with pytest.raises(UserError, match="differ in action values"):
        run([demos, DATA / "colours_v21"], out, "prepare.robot=arm")
    assert not out.exists()


def test_a_red_frame_gives_the_same_latent_when_prepared_and_when_acting(tmp_path, out):
    demos, red = write_lerobot(tmp_path / "demos", [1]), plain((255, 0, 0), (48, 80))
    red[:, 50:] = np.random.default_rng(0).integers(0, 256, (48, 30, 3))
    write_video(video_of(demos, 0), [red], codec="libx264rgb", pixels="rgb24", crf="0")
    shard_set = run(demos, out)
    inputs, window = shard_set.manifest.inputs, windows(shard_set)[0]
    acting = load_video_encoder(inputs.encoders, "cpu").encode(tile_images({CAMERA: red}, inputs.tiles)[None, :, None])
    assert torch.equal(window["latents"][:, :1], acting[0].bfloat16())
    assert pictures(window)[0, 0, 0].tolist() == [255, 0, 0]


def test_frames_are_resized_once_with_flat_memory_and_file_handles(tmp_path, monkeypatch):
    resize, handles = cutting.resize, []

    def watched(image, tile):
        handles.append(psutil.Process().num_fds())
        return resize(image, tile)

    monkeypatch.setattr(cutting, "resize", watched)
    peaks = []
    for episodes in (5, 50):
        demos = write_lerobot(tmp_path / str(episodes), [8] * episodes)
        handles.clear()
        tracemalloc.start()
        run(demos, tmp_path / f"out{episodes}", "prepare.tile_height=256", "prepare.tile_width=256", PARTS)
        peaks.append((tracemalloc.get_traced_memory()[1], max(handles)))
        tracemalloc.stop()
        assert len(handles) == 8 * episodes
    # How far decoding gets ahead varies by a few frames; keeping them would take 360. `wam bench` measures the process.
    assert peaks[1][0] - peaks[0][0] < 36 * 256 * 256 * 3
    assert peaks[1][1] <= peaks[0][1] + 4  # an upload may be under way, or not


@pytest.mark.parametrize("name", ["colours_v21", "colours_v30"])
def test_a_source_on_s3_gives_the_same_windows(name, s3, out, tmp_path):
    fs, path = storage.locate(f"{s3}/{name}")
    fs.put(str(DATA / name), path, recursive=True)
    run(f"{s3}/{name}", out)
    run(DATA / name, tmp_path / "local")
    assert stored_files(out / "shards") == stored_files(tmp_path / "local/shards")
    assert run(f"{s3}/{name}/", out).manifest.version == 1


def _tree(files):
    folders = {str(folder) for path in files for folder in PurePath(path).parents[:-1]}
    entries = [{"type": "directory", "path": folder, "oid": "0"} for folder in sorted(folders)]
    return entries + [
        {"type": "file", "path": p, "size": len(d), "oid": hashlib.sha1(d).hexdigest()} for p, d in files.items()
    ]


def stand_in_hub(repos, asked):
    """Serves the folders `repos` as huggingface-hub asks for them, and notes each file in `asked`."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            url = self.path.partition("?")[0]
            name = next((name for name in repos if f"/{name}/" in f"{url}/"), None)
            files = {path[1:]: data for path, data in stored_files(repos[name]).items()} if name else {}
            if "/resolve/" in url:
                asked.append(path := url.split("/resolve/")[1].partition("/")[2])
                body = files[path]
            elif "/tree/" in url:
                body = json.dumps(_tree(files)).encode()
            else:
                body = json.dumps({"id": name, "sha": "a" * 40, "siblings": [{"rfilename": p} for p in files]}).encode()
            self.send_response(200 if name else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Hub)


def test_a_fetched_hub_dataset_and_encoders_work_offline(demos, out, tmp_path, monkeypatch):
    from huggingface_hub import constants

    storage.write_bytes(f"{make_wan_encoders(tmp_path / 'wan')}/transformer/config.json", b"{}")
    asked, url = [], "hf://datasets/lab/drawers"
    with stand_in_hub({"lab/drawers": demos, "lab/wan": tmp_path / "wan"}, asked) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        assert describe_source(url, PrepareSettings())["frames"] == sum(LENGTHS)
        assert not [path for path in asked if path.endswith(".mp4")]
        for fetch, name in ((fetch_source, url), (fetch_encoders, "lab/wan")):
            with pytest.raises(UserError, match="not in the Hub cache"):
                fetch(name, offline=True)
            fetch(name)
            fetch(name, offline=True)
        with pytest.raises(UserError, match="lab/typo"):
            fetch_source("hf://datasets/lab/typo")
        server.shutdown()
    assert "vae/config.json" in asked
    assert "transformer/config.json" not in asked
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    manifest = run(url, out, "prepare.encoders=lab/wan", "prepare.stride=40").manifest
    assert (manifest.sources[0].source.name, manifest.sources[0].windows) == ("drawers", 4)
    assert manifest.inputs.encoders.name == "lab/wan"


@pytest.mark.parametrize(
    ("source", "setting"),
    [
        ("demos", "instruction=wave"),
        ("demos", "clip_camera=front"),
        ("clips", "match_frames=order"),
        ("clips", "action=action"),
        ("clips", "state_names=x"),
        ("demos clips", "sources={demos: {instruction: wave}}"),
        ("demos clips", "sources={clips: {cameras: front}}"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, out, source, setting):
    write_lerobot(tmp_path / "demos", [2])
    write_video(tmp_path / "clips/a.mp4", [plain(0)])
    with pytest.raises(UserError, match=r"prepare\.\S+ would do nothing for"):
        run([tmp_path / name for name in source.split()], out, f"prepare.{setting}")
    assert not out.exists()


def test_settings_that_a_stored_source_used_may_stay(tmp_path, out):
    write_video(tmp_path / "clips/a.mp4", [plain(0)])
    settings = ["prepare.instruction=wave", "prepare.cameras=front"]
    run(tmp_path / "clips", out, *settings)
    assert run(write_lerobot(tmp_path / "demos", [2]), out, *settings).manifest.version == 2


def test_shards_are_not_called_archives(out):
    with pytest.raises(UserError, match="shards that `wam prepare` made") as refusal:
        run(DATA / "shards_v1", out)
    assert "unpack" not in str(refusal.value)
