"""Reads a folder of HDF5 demos: LIBERO, robomimic, ALOHA or RoboTwin."""

import logging
import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, override

import h5py
import numpy as np

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.prepare import SourceSettings
from wamkit.data_prep.sources.base import SourceReader, same_rate
from wamkit.data_prep.sources.episodes import (
    BrokenEpisode,
    EpisodeRows,
    FrameRequest,
    Frames,
    SourceEpisode,
    hash_bytes,
    join_columns,
    parsing,
)
from wamkit.data_prep.sources.folder import SourceFolder, natural_key
from wamkit.data_prep.sources.hdf5_layouts import Datasets, Demo, find_demos, is_raw_image
from wamkit.data_prep.sources.names import choose_columns
from wamkit.data_prep.sources.pictures import decode_image, to_rgb

log = logging.getLogger(__name__)

# Later versions of RoboTwin write this JPEG comment to say that red and blue are not exchanged.
_TRUE_COLOURS = b"\xff\xfe\x00\x0aXPL-RGB1"


def _is_hdf5(path: str) -> bool:
    return path.lower().endswith((".hdf5", ".h5"))


class _DemoEntry(NamedTuple):
    path: str
    demo: Demo | None
    lengths: dict[str, int]  # of its cameras and chosen columns
    problem: str | None = None
    scalars: tuple[str, ...] = ()  # its other columns that hold one number, for each frame or in all


class Hdf5Reader(SourceReader):
    """Reads HDF5 demos. The first demo decides the layout and the columns, and the others must match it."""

    @classmethod
    @override
    def find_datasets(cls, folder: SourceFolder) -> list[SourceFolder]:
        parents = {posixpath.dirname(path) for path in folder.files if _is_hdf5(path)}
        # RoboTwin keeps `data` beside `instructions`.
        return folder.split(re.sub(r"(^|/)data$", "", parent) for parent in parents)

    @classmethod
    @override
    def files_to_read(cls, dataset: SourceFolder) -> SourceFolder:
        return dataset.only(lambda path: _is_hdf5(path) or path.startswith("instructions/"))

    def __init__(self, folder: SourceFolder, settings: SourceSettings) -> None:
        super().__init__(folder, settings)
        self.format = ""
        self.entries: list[_DemoEntry] = []
        for path in sorted(filter(_is_hdf5, folder.files), key=natural_key):
            try:
                with self._open(path) as file:
                    found = find_demos(folder, path, file, _list_datasets(file))
                    self.entries += [self._entry(path, demo, datasets) for demo, datasets in found]
            except BrokenEpisode as error:
                self.entries.append(_DemoEntry(path, None, {}, str(error)))
        demos = [entry.demo for entry in self.entries if entry.demo]
        if not demos:
            raise UserError(f"{folder.url}: {format_list([entry.problem for entry in self.entries], 3)}")
        self.cameras = list(dict.fromkeys(camera for demo in demos for camera in demo.cameras))
        self.fps = demos[0].fps or settings.fps
        self.without_instruction = sum(not demo.instructions for demo in demos)
        self.instructions = list(dict.fromkeys(text for demo in demos for text in self._wordings(demo)))

    @contextmanager
    def _open(self, path: str) -> Iterator[h5py.File]:
        # h5py reports a damaged structure as any of these.
        damage = parsing(path, KeyError, RuntimeError, TypeError)
        with self.folder.open(path) as raw, damage, h5py.File(raw) as file:
            yield file

    def _entry(self, path: str, demo: Demo, datasets: Datasets) -> _DemoEntry:
        if not self.format:
            self._choose_columns(demo, datasets)
        if demo.format != self.format:
            raise UserError(f"{self.folder.url} mixes {self.format} and {demo.format} files; give each its own folder")
        names = [*demo.cameras.values(), *self.action, *self.state]
        lengths = {name: len(datasets[name]) for name in names if name in datasets and datasets[name].ndim}
        others = {name: data for name, data in datasets.items() if name not in names and data.dtype.kind in "fiub"}
        scalars = tuple(
            name for name, data in others.items() if data.shape is not None and data.shape[1:] in ((), (1,))
        )
        return _DemoEntry(path, demo, lengths, None, scalars)

    def _choose_columns(self, demo: Demo, datasets: Datasets) -> None:
        self.format = demo.format
        if demo.format == "LIBERO":
            self.options = {"convert_gripper": self.settings.action is None}
        self.columns = [name for name, data in datasets.items() if data.ndim and name not in demo.cameras.values()]
        numeric = {name: data for name, data in datasets.items() if data.dtype.kind in "fiub" and 0 < data.ndim < 3}
        sizes = {name: math.prod(data.shape[1:]) for name, data in numeric.items() if name not in demo.cameras.values()}
        self.action = choose_columns("action", self.settings.action, demo.action, sizes, self.folder.url)
        self.state = choose_columns("state", self.settings.state, demo.state, sizes, self.folder.url)
        self.action_dim = sum(sizes[name] for name in self.action)
        self.state_dim = sum(sizes[name] for name in self.state)
        if "base_action" in sizes and self.settings.action is None:
            log.warning("%s: the base is left out; prepare.action=action,base_action takes it in", self.folder.url)

    def _wordings(self, demo: Demo) -> tuple[str, ...]:
        return demo.instructions or (self.settings.instruction or "",)

    @override
    def episodes(self, cameras: Sequence[str], fps: float) -> list[SourceEpisode]:
        if self.without_instruction and self.settings.instruction is None:
            raise UserError(
                f"{self.folder.url} has {self.without_instruction} episodes without an instruction; give one with "
                "prepare.instruction, or for each folder with prepare.sources={NAME: {instruction: TEXT}}"
            )
        return [self._episode(number, cameras, fps) for number in range(len(self.entries))]

    def _episode(self, number: int, cameras: Sequence[str], fps: float) -> SourceEpisode:
        path, demo, lengths, problem, _ = self.entries[number]
        if demo is None:
            return SourceEpisode(number, path, 0, (path,), problem)
        names = [*(demo.cameras.get(camera, camera) for camera in cameras), *self.action, *self.state]
        length = lengths.get(names[0], 0)
        if missing := [name for name in names if name not in lengths]:
            problem = f"it has no {format_list(missing)}"
        elif any(lengths[name] != length for name in names):
            problem = f"its lengths disagree: {format_list(f'{name} {lengths[name]}' for name in names)}"
        elif demo.fps and not same_rate(demo.fps, fps):
            problem = f"it runs at {demo.fps:g} fps, and the rest at {fps:g}"
        name = f"{path}/{posixpath.basename(demo.group)}" if demo.group else path
        return SourceEpisode(number, name, max(0, length - demo.action_is_next_row), (path,), problem)

    @override
    def rows(self, episode: SourceEpisode) -> EpisodeRows:
        path, demo, *_ = self.entries[episode.number]
        assert demo is not None
        first_action_row = int(demo.action_is_next_row)
        length = episode.length
        with self._open(path) as file:
            group = file[demo.group or "/"]
            actions = join_columns({name: group[name][first_action_row:] for name in self.action}, length)
            states = join_columns({name: group[name][:length] for name in self.state}, length)
            flags = {name: group[name][()] for name in self.entries[episode.number].scalars} | _number_attributes(group)
        if actions is not None and self.options.get("convert_gripper"):
            # The simulator has −1 for open and 1 for closed. The published datasets and models have 1 and 0.
            actions[:, -1] = (1 - actions[:, -1]) / 2
        wordings = self._wordings(demo)
        # The wording changes with each window. If it changed with each frame, a stride could skip most of them.
        step = self.settings.stride * self.settings.thin
        instructions = [wordings[frame // step % len(wordings)] for frame in range(length)]
        return EpisodeRows(demo.task or wordings[0], instructions, actions, states, flags)

    @override
    def video_hash(self, camera: str, episode: SourceEpisode) -> str:
        path, demo, *_ = self.entries[episode.number]
        assert demo is not None
        with self._open(path) as file:
            dataset = file[demo.group or "/"][demo.cameras[camera]]
            return f"{demo.turn} {dataset.shape} {dataset.dtype} {hash_bytes(_stored_bytes(dataset))}"

    @override
    def frames(self, camera: str, request: FrameRequest) -> Frames:
        episode = request.episode
        wanted = request.wanted
        path, demo, *_ = self.entries[episode.number]
        assert demo is not None
        with self._open(path) as file:
            dataset = file[demo.group or "/"][demo.cameras[camera]]
            read = _read_raw if is_raw_image(dataset) else _read_compressed
            for image in read(dataset, wanted):
                yield {"half": image[::-1, ::-1], "mirror": image[:, ::-1], None: image}[demo.turn]


def _number_attributes(group: h5py.Group) -> dict[str, float]:
    numbers = {}
    for name in group.attrs:
        # h5py cannot read every type of attribute, and such a one is no flag.
        with suppress(OSError, TypeError):
            value = np.asarray(group.attrs[name])
            if value.size == 1 and value.dtype.kind in "fiub":
                numbers[name] = value.item()
    return numbers


def _stored_bytes(dataset: h5py.Dataset) -> Iterator[bytes]:
    """Yields the content of the camera `dataset`, without unpacking it."""
    if dataset.chunks and is_raw_image(dataset):
        corners = (tuple(axis.start for axis in chunk) for chunk in dataset.iter_chunks())
        return (dataset.id.read_direct_chunk(corner)[1] for corner in corners)
    return (bytes(frame) for frame in dataset)


def _read_raw(dataset: h5py.Dataset, wanted: Sequence[int]) -> Frames:
    # A chunk may span many frames, and would be unpacked again for each of them.
    chunk_frames = dataset.chunks[0] if dataset.chunks else 1
    start = -1
    block = dataset[:0]
    for frame in wanted:
        if frame - frame % chunk_frames != start:
            start = frame - frame % chunk_frames
            block = dataset[start : start + chunk_frames]
        yield to_rgb(block[frame - start])


def _read_compressed(dataset: h5py.Dataset, wanted: Sequence[int]) -> Frames:
    if dataset.ndim > 2:
        raise BrokenEpisode(f"{dataset.name} is {dataset.dtype} {dataset.shape}, neither uint8 pictures nor JPEG")
    for frame in wanted:
        data = bytes(dataset[frame])
        image = decode_image(data)
        # ALOHA and RoboTwin hand RGB to OpenCV, which takes it for BGR: their JPEGs have red and blue exchanged.
        yield image if _TRUE_COLOURS in data else np.take(image, [2, 1, 0], axis=2)


def _list_datasets(file: h5py.File) -> Datasets:
    """Returns the datasets stored in `file` itself. Links and storage that lead to other files are not followed."""
    datasets: Datasets = {}

    def visit(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual:
            datasets[name] = item

    file.visititems(visit)
    return datasets
