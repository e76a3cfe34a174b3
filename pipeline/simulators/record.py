"""Records the scripted experts' demos as a LeRobot v3.0 dataset, with one video and one table for each task."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.video.frame import PictureType
from tqdm import tqdm

from wamkit.configs.errors import UserError
from wamkit.configs.system import storage
from wamkit.pipeline.simulators import metaworld
from wamkit.pipeline.simulators.metaworld import CAMERA, FPS, IMAGE_SIZE, MetaWorld

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
# At the same file size, the usual yuv420p blurs small coloured parts and decodes darker than what a policy will see.
PIXEL_FORMAT = "yuv444p"
MAX_FAILURES_IN_A_ROW = 20

_Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Recorded:
    """How many demos and frames were recorded of one task, and how many failed episodes were left out."""

    task: str
    demos: int
    frames: int
    failed: int


@dataclass(frozen=True)
class _Demo:
    """One successful episode. Row t holds what was seen before action t."""

    placement: int
    images: np.ndarray
    states: np.ndarray
    actions: np.ndarray


def record(out: str, tasks: Sequence[str], demos: int, seed: int) -> list[Recorded]:
    """Writes `demos` successful episodes of each task to the new or empty folder `out`. `seed` places the objects."""
    instructions = [metaworld.instruction_for(task) for task in tasks]
    if len(set(tasks)) < len(tasks):
        raise UserError("--tasks names a task twice; name each once, and raise --demos for more episodes")
    if demos < 1 or seed < 0:
        raise UserError(f"--demos must be 1 or more and --seed 0 or more, not {demos} and {seed}")
    if storage.list_names(out):
        raise UserError(f"{out} is not empty; choose a new or empty folder")

    dataset = _DatasetWriter(out)
    results = []
    for task in tasks:
        with MetaWorld(task, seed) as simulator:
            successes = itertools.islice(_expert_demos(simulator), demos)
            progress = tqdm(successes, task, demos, unit="demo", disable=None)
            results.append(dataset.add_task(simulator, iter(progress)))
    dataset.commit(instructions)
    return results


def _expert_demos(simulator: MetaWorld) -> Iterator[_Demo]:
    failures = 0
    for placement in itertools.count():
        if demo := _attempt(simulator, placement):
            failures = 0
            yield demo
            continue
        failures += 1
        if failures == MAX_FAILURES_IN_A_ROW:
            raise UserError(
                f"the {simulator.task} expert failed {failures} times in a row; reinstall the metaworld extra"
            )


def _attempt(simulator: MetaWorld, placement: int) -> _Demo | None:
    simulator.reset(placement)
    rows = []
    for _ in range(metaworld.MAX_STEPS):
        action = simulator.expert_action()
        rows.append((simulator.image(), simulator.state(), action))
        if simulator.step(action):
            return _Demo(placement, *map(np.stack, zip(*rows, strict=True)))
    return None


class _DatasetWriter:
    def __init__(self, url: str) -> None:
        self.url = url
        self.tasks = 0
        self.frames = 0
        self.episodes: list[dict[str, Any]] = []
        self.columns: list[_Columns] = []

    def add_task(self, simulator: MetaWorld, demos: Iterator[_Demo]) -> Recorded:
        first_episode = len(self.episodes)
        first_frame = self.frames
        file = {"chunk_index": 0, "file_index": self.tasks}
        with (
            storage.writing(storage.join(self.url, VIDEO_PATH.format(video_key=CAMERA, **file))) as path,
            _open_video(path) as video,
        ):
            for demo in demos:
                _encode(video, demo.images)
                self._add_episode(demo, simulator.instruction, file, self.frames - first_frame)
            video.mux(video.streams.video[0].encode())
        columns = _concatenate(self.columns[first_episode:])
        table = pa.table({key: _to_arrow(values) for key, values in columns.items() if key != CAMERA})
        self._write_table(DATA_PATH.format(**file), table)
        self.tasks += 1
        kept = len(self.episodes) - first_episode
        return Recorded(simulator.task, kept, self.frames - first_frame, failed=demo.placement + 1 - kept)

    def _add_episode(self, demo: _Demo, instruction: str, file: dict[str, int], video_start: int) -> None:
        length = len(demo.actions)
        steps = np.arange(length)
        columns = {
            CAMERA: demo.images[::16, ::4, ::4].copy(),  # LeRobot also takes its statistics from a subset.
            "observation.state": demo.states,
            "action": demo.actions,
            "timestamp": (steps / FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(length, len(self.episodes)),
            "index": self.frames + steps,
            "task_index": np.full(length, self.tasks),
        }
        episode = {
            "episode_index": len(self.episodes),
            "tasks": [instruction],
            "length": length,
            "dataset_from_index": self.frames,
            "dataset_to_index": self.frames + length,
            **{f"data/{key}": index for key, index in file.items()},
            **{f"videos/{CAMERA}/{key}": index for key, index in file.items()},
            f"videos/{CAMERA}/from_timestamp": video_start / FPS,
            f"videos/{CAMERA}/to_timestamp": (video_start + length) / FPS,
            **{f"stats/{key}/{name}": value for key in columns for name, value in _statistics(columns[key]).items()},
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        }
        self.episodes.append(episode)
        self.columns.append(columns)
        self.frames += length

    def commit(self, instructions: list[str]) -> None:
        columns = _concatenate(self.columns)
        self._write_table("meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(self.episodes))
        self._write_table("meta/tasks.parquet", _tasks_table(instructions))
        self._write_json("meta/stats.json", {key: _statistics(values) for key, values in columns.items()})
        info = {
            "codebase_version": "v3.0",
            "robot_type": "sawyer",
            "total_episodes": len(self.episodes),
            "total_frames": self.frames,
            "total_tasks": self.tasks,
            "chunks_size": 1000,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": FPS,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": DATA_PATH,
            "video_path": VIDEO_PATH,
            "features": {key: _feature(key, values) for key, values in columns.items()},
        }
        self._write_json("meta/info.json", info)  # It comes last, since readers take it as the sign of a dataset.

    def _write_table(self, name: str, table: pa.Table) -> None:
        with storage.writing(storage.join(self.url, name)) as path:
            pq.write_table(table, path)

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        storage.write_bytes(storage.join(self.url, name), json.dumps(content, indent=1).encode())


def _open_video(path: Path) -> av.container.OutputContainer:
    video = av.open(str(path), "w", format="mp4")
    # It uses one thread, so that the bytes do not depend on the number of cores.
    stream = video.add_stream("libx264", FPS, {"crf": "22", "bf": "0", "forced-idr": "1", "threads": "1"})
    assert isinstance(stream, av.VideoStream)
    stream.cctx.width = stream.cctx.height = IMAGE_SIZE
    stream.cctx.pix_fmt = PIXEL_FORMAT
    return video


def _encode(video: av.container.OutputContainer, images: np.ndarray) -> None:
    for step, image in enumerate(images):
        frame = av.VideoFrame.from_ndarray(image, "rgb24")
        if step == 0:
            frame.pict_type = PictureType.I  # A reader can then seek straight to any episode.
        video.mux(video.streams.video[0].encode(frame))


def _concatenate(episodes: list[_Columns]) -> _Columns:
    return {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}


def _to_arrow(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim > 1 else pa.array(values)


def _statistics(values: np.ndarray) -> dict[str, Any]:
    """Returns statistics in LeRobot's shapes: [size] for a vector, and [3, 1, 1] from 0 to 1 for images."""
    rows = values.reshape(-1, 3, 1, 1) / 255 if values.ndim == 4 else values.reshape(len(values), -1).astype(float)
    statistics = {"min": rows.min(0), "max": rows.max(0), "mean": rows.mean(0), "std": rows.std(0)}
    statistics |= {f"q{percent:02d}": np.percentile(rows, percent, axis=0) for percent in (1, 10, 50, 90, 99)}
    return {name: value.tolist() for name, value in statistics.items()} | {"count": [len(values)]}


def _feature(key: str, values: np.ndarray) -> dict[str, Any]:
    if key != CAMERA:
        names = {"observation.state": metaworld.STATE_NAMES, "action": metaworld.ACTION_NAMES}.get(key)
        return {"dtype": values.dtype.name, "shape": [values[0].size], "names": names}
    video = {"height": IMAGE_SIZE, "width": IMAGE_SIZE, "channels": 3, "fps": FPS, "is_depth_map": False}
    encoding = {"codec": "h264", "pix_fmt": PIXEL_FORMAT}
    video_info = {f"video.{name}": value for name, value in (video | encoding).items()}
    return {
        "dtype": "video",
        "shape": [IMAGE_SIZE, IMAGE_SIZE, 3],
        "names": ["height", "width", "channels"],
        "info": video_info | {"has_audio": False},
    }


def _tasks_table(instructions: list[str]) -> pa.Table:
    """LeRobot reads this with pandas, and expects the instructions as the index."""
    index = "__index_level_0__"
    columns: list[dict[str, Any]] = [
        {"name": "task_index", "field_name": "task_index", "pandas_type": "int64", "numpy_type": "int64"},
        {"name": None, "field_name": index, "pandas_type": "unicode", "numpy_type": "object"},
    ]
    columns = [column | {"metadata": None} for column in columns]
    pandas = {"index_columns": [index], "column_indexes": [], "columns": columns}
    content = {"task_index": range(len(instructions)), index: instructions}
    return pa.table(content, metadata={"pandas": json.dumps(pandas)})
