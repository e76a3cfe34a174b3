"""A made-up LeRobot dataset of 512×512 AV1, as LIBERO's is."""

import json
import os
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SIDE, FPS = 512, 20


def write_video(path: Path, frames: int, seed: int) -> None:
    """A pan over a texture with detail at every scale, encoded as LeRobot encodes."""
    os.environ.setdefault("SVT_LOG", "1")
    random, size = np.random.default_rng(seed), (SIDE + frames, SIDE + frames)
    layers = [Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (4, 16, 64, 256)]
    scene = np.average(np.array(layers), 0, [8, 4, 2, 1]).astype(np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        assert isinstance(stream, av.VideoStream)
        stream.width = stream.height = SIDE
        for step in range(frames):
            view = np.ascontiguousarray(scene[step // 2 :, step:][:SIDE, :SIDE])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        container.mux(stream.encode())


def write_dataset(folder: Path, episodes: int, frames: int) -> Path:
    """Every episode is the videos in `folder`, one for each camera."""
    cameras = sorted(video.stem for video in folder.glob("*.mp4"))
    root = folder / f"episodes-{episodes}"
    for name in ("meta", "data", *cameras):
        (root / name).mkdir(parents=True)
    features = {name: {"dtype": "video"} for name in cameras} | {n: {"dtype": "float32"} for n in ("action", "state")}
    paths = {"data_path": "data/{episode_index}.parquet", "video_path": "{video_key}/{episode_index}.mp4"}
    (root / "meta/info.json").write_text(
        json.dumps({"codebase_version": "v2.1", "fps": FPS, "features": features} | paths)
    )
    lines = [json.dumps({"episode_index": n, "length": frames, "tasks": [f"task {n % 10}"]}) for n in range(episodes)]
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    for number in range(episodes):
        values = list(np.random.default_rng(number).random((frames, 7), np.float32))
        pq.write_table(pa.table({"action": values, "state": values}), root / f"data/{number}.parquet")
        for camera in cameras:
            (root / camera / f"{number}.mp4").hardlink_to(folder / f"{camera}.mp4")
    return root
