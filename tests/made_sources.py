"""Writes small datasets whose every frame says which it is, and reads back what `prepare` made of them."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from wamkit.configs.load import load_settings
from wamkit.configs.system import storage
from wamkit.data_prep.encoders.tiny import TinyCodec
from wamkit.data_prep.shards import ShardSet
from wamkit.launchers.workflows.preparation import prepare, prepare_share

SMALL = ["prepare.tile_height=32", "prepare.tile_width=32", "launch.device=cpu"]
CAMERA = "observation.images.front"
TOLERANCE = 8  # of 255, for lossy video; neighbouring frames differ by 37 or more


def run(sources, out, *overrides, config="tiny", share=None):
    sources = sources if isinstance(sources, list) else [sources]
    # Tile sizes are refused beside a preset that lists its tiles.
    small = ["launch.device=cpu"] if load_settings(config).prepare.tiles else SMALL
    settings = load_settings(config, [*small, *overrides])
    if share:
        prepare_share(list(map(str, sources)), str(out), settings, share)
    else:
        print(prepare(sources, out, settings).summary)
    return None if share else ShardSet(str(out))


def colour(episode, frame):
    return np.array([20 + frame * 37 % 216, 20 + frame // 6 * 29 % 216, 20 + episode * 47 % 216], np.uint8)


def plain(rgb, size=(32, 32)):
    return np.full((*size, 3), rgb, np.uint8)


def windows(shard_set, source=0):
    """Each window's label and tensors, in one dict."""
    rows = range(shard_set.manifest.sources[source].windows)
    return [shard_set.label(source, row) | shard_set.window(source, row) for row in rows]


def pictures(window):
    """[3, H, W, 3]: the window's first frame, and the means of its next four and its last four."""
    video = TinyCodec(torch.device("cpu")).decode(window["latents"][None].float())[0]
    return video[:, ::4].permute(1, 2, 3, 0).numpy().astype(float)


def assert_shows(window, colours, column=8, tolerance=TOLERANCE):
    """That its nine frames are those of an episode with these colours, at that column of pixels."""
    frames = np.array(colours, float)[np.minimum(window["frame"] + 4 * np.arange(9), len(colours) - 1)]
    want = np.stack([frames[0], frames[1:5].mean(0), frames[5:].mean(0)])
    assert np.abs(pictures(window)[:, 8, column] - want).max() <= tolerance, (window["episode"], window["frame"])


def stored_files(url):
    fs, root = storage.locate(str(url))
    return {path.removeprefix(root): fs.cat_file(path) for path in fs.find(root)}


def write_video(path, images, rate=30, times=None, codec="libx264", pixels="yuv420p", rotation=0, **options):
    """`times` are in seconds, for a variable frame rate."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    # With the index first, a file that is cut short still opens.
    index_first = {"movflags": "faststart"} if Path(path).suffix.lower() in (".mp4", ".mov") else {}
    quality = {} if codec == "mjpeg" else {"crf": "10"}
    with av.open(str(path), "w", options=index_first) as container:
        stream = container.add_stream(codec, rate, quality | options)
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = *images[0].shape[:2], pixels
        tick = stream.cctx.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "rgb24")
            frame.pts, frame.time_base = round(times[number] * 1000) if times else number, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_table(path, drop=(), **columns):
    table = pq.read_table(path).drop_columns(list(drop))
    pq.write_table(pa.table({name: table[name] for name in table.column_names} | columns), path)


def cut_short(path, share=0.8):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def table_of(root, episode):
    return root / f"data/chunk-000/episode_{episode:06d}.parquet"


def video_of(root, episode):
    return root / f"videos/chunk-000/{CAMERA}/episode_{episode:06d}.mp4"


def _rows(episode, length, fps):
    frames = range(length)
    columns = {"action": [[float(episode), float(f)] for f in frames], "observation.state": [[-f] for f in frames]}
    columns |= {"timestamp": np.float32(frames) / fps, "frame_index": frames}
    return pa.table(columns | {"episode_index": [episode] * length, "task_index": [episode % 2] * length})


def write_lerobot(root, lengths, version="v2.1", fps=30, video_rate=None, episodes_a_file=3, **video):
    """`lengths` is a list, or a dict by episode number. An action is (episode, frame), and a state is −frame."""
    lengths = lengths if isinstance(lengths, dict) else dict(enumerate(lengths))
    rate = video_rate or fps
    for folder in ("meta/episodes", "data/chunk-000"):
        (root / folder).mkdir(parents=True)
    features = {CAMERA: {"dtype": "video"}, "action": {"dtype": "float32"}, "observation.state": {"dtype": "float32"}}
    info = {"codebase_version": version, "fps": fps, "features": features, "total_episodes": 999, "total_frames": 1}
    records = {n: {"episode_index": n, "tasks": [f"task {n % 2}"], "length": size} for n, size in lengths.items()}
    tasks = [{"task_index": number, "task": f"task {number}"} for number in (0, 1)]
    images = {n: [plain(colour(n, frame)) for frame in range(size)] for n, size in lengths.items()}
    if version == "v3.0":
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        for file, first in enumerate(range(0, len(lengths), episodes_a_file)):
            numbers, frames = list(lengths)[first : first + episodes_a_file], []
            for n in numbers:
                span = {"from_timestamp": float(len(frames) / rate), "chunk_index": 0, "file_index": file}
                frames += images[n]
                span["to_timestamp"] = float(len(frames) / rate)
                records[n] |= {f"videos/{CAMERA}/{key}": value for key, value in span.items()}
            write_video(root / f"videos/{CAMERA}/chunk-000/file-{file:03d}.mp4", frames, rate, **video)
            rows = pa.concat_tables(_rows(n, lengths[n], fps) for n in numbers)
            pq.write_table(rows, root / f"data/chunk-000/file-{file:03d}.parquet")
        pq.write_table(pa.Table.from_pylist(list(records.values())), root / "meta/episodes/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
    else:
        for n, size in lengths.items():
            write_video(video_of(root, n), images[n], rate, **video)
            pq.write_table(_rows(n, size, fps), table_of(root, n))
        write_lines(root / "meta/episodes.jsonl", records.values())
        write_lines(root / "meta/tasks.jsonl", tasks)
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def assert_is_made_lerobot(shard_set, lengths, stride=1):
    lengths = lengths if isinstance(lengths, dict) else dict(enumerate(lengths))
    found = windows(shard_set)
    starts = [(n, frame) for n, size in lengths.items() for frame in range(0, size, stride)]
    assert [(window["episode"], window["frame"]) for window in found] == starts
    for window in found:
        episode = window["episode"]
        assert_shows(window, [colour(episode, frame) for frame in range(lengths[episode])])
        assert window["actions"][0].tolist() == [episode, window["frame"]]
        assert window["instruction"] == f"task {episode % 2}"
