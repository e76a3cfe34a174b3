"""Reads a camera whose images a LeRobot dataset keeps in its tables."""

import posixpath
from collections.abc import Iterator, Sequence

import numpy as np

from wamkit.data_prep.sources.episodes import BrokenEpisode, Frames, hash_bytes, parsing
from wamkit.data_prep.sources.folder import SourceFolder
from wamkit.data_prep.sources.lerobot_meta import FileSpan
from wamkit.data_prep.sources.pictures import decode_image, to_rgb
from wamkit.data_prep.sources.table import read_cells


def table_frames(folder: SourceFolder, span: FileSpan, camera: str, wanted: Sequence[int]) -> Frames:
    """Yields the `wanted` images of `camera`, for the episode whose rows are `span`."""
    for frame, content in zip(wanted, _contents(folder, span, camera, wanted), strict=True):
        with parsing(f"frame {frame} of {camera} in {span.path}", OverflowError, TypeError):
            image = decode_image(content) if isinstance(content, bytes) else to_rgb(content)
        yield image


def hash_table_frames(folder: SourceFolder, span: FileSpan, camera: str, length: int) -> str:
    """Returns a hash of the stored bytes of the `length` images of `camera` in `span`."""
    contents = _contents(folder, span, camera, range(length))
    return hash_bytes(item if isinstance(item, bytes) else b"%a%b" % (item.shape, item.tobytes()) for item in contents)


def _contents(folder: SourceFolder, span: FileSpan, camera: str, wanted: Sequence[int]) -> Iterator[bytes | np.ndarray]:
    """Yields each `wanted` image as it is stored: the content of an image file, or an array."""
    rows = [int(span.start) + frame for frame in wanted]
    for frame, cell in zip(wanted, read_cells(folder, span.path, camera, rows), strict=True):
        with parsing(f"frame {frame} of {camera} in {span.path}", OverflowError, TypeError):
            content = np.array(cell, np.uint8) if isinstance(cell, list) else _image_bytes(folder, cell)
        yield content


def _image_bytes(folder: SourceFolder, cell: object) -> bytes:
    content = cell
    if isinstance(cell, dict):
        content = cell.get("bytes") or cell.get("path")
    if isinstance(content, bytes):
        return content
    if isinstance(content, str) and posixpath.normpath(content) in folder.files:
        return folder.read_bytes(posixpath.normpath(content))
    raise BrokenEpisode(f"an image is neither in its table nor a file inside the dataset: {content!r:.100}")
