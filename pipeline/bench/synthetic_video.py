"""Writes a synthetic LeRobot dataset whose videos are 512×512 AV1, as LIBERO's are."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SIDE = 512
FPS = 20


def write_video(path: Path, frames: int, seed: int) -> None:
    """Writes to `path` a pan over a random texture with detail at every scale, encoded as LeRobot encodes."""
    os.environ.setdefault("SVT_LOG", "1")
    random = np.random.default_rng(seed)
    size = (SIDE + frames, SIDE + frames)
    layers = [Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (4, 16, 64, 256)]
    scene = np.average(np.array(layers), 0, [8, 4, 2, 1]).astype(np.uint8)
    # Run as root, SVT-AV1 gives its caller's thread real-time priority for good, and later children would inherit that.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_encode_pan, path, scene, frames).result()


def _encode_pan(path: Path, scene: np.ndarray, frames: int) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width = stream.cctx.height = SIDE
        for step in range(frames):
            view = np.ascontiguousarray(scene[step // 2 :, step:][:SIDE, :SIDE])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        container.mux(stream.encode())


def write_dataset(folder: Path, episodes: int, frames: int) -> Path:
    """Writes a dataset inside `folder`, and returns its path. Every episode has the videos that lie in `folder`."""
    cameras = sorted(video.stem for video in folder.glob("*.mp4"))
    root = folder / f"episodes-{episodes}"
    for name in ("meta", "data", *cameras):
        (root / name).mkdir(parents=True)
    features = {camera: {"dtype": "video"} for camera in cameras}
    features |= {"action": {"dtype": "float32"}, "state": {"dtype": "float32"}}
    paths = {"data_path": "data/{episode_index}.parquet", "video_path": "{video_key}/{episode_index}.mp4"}
    info = {"codebase_version": "v2.1", "fps": FPS, "features": features, **paths}
    (root / "meta/info.json").write_text(json.dumps(info))
    lines = [json.dumps({"episode_index": n, "length": frames, "tasks": [f"task {n % 10}"]}) for n in range(episodes)]
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    for number in range(episodes):
        values = list(np.random.default_rng(number).random((frames, 7), np.float32))
        pq.write_table(pa.table({"action": values, "state": values}), root / f"data/{number}.parquet")
        for camera in cameras:
            (root / camera / f"{number}.mp4").hardlink_to(folder / f"{camera}.mp4")
    return root
