"""Named tensors in safetensors files at any URL, read one at a time."""

import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from fsspec import AbstractFileSystem
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from wamkit.configs.errors import CorruptFile, UserError, format_list
from wamkit.configs.system import storage

Shapes = dict[str, tuple[int, ...]]

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class _Entry(NamedTuple):
    url: str
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    checksum: str | None


class TensorFiles(Mapping[str, Tensor]):
    """The tensors of the safetensors files at `urls`. Each look-up reads only that tensor's bytes, and checks them.

    The safetensors library reads only whole local files, and a checkpoint in a bucket is larger than a node's disk.
    """

    def __init__(self, urls: Iterable[str]) -> None:
        with ThreadPoolExecutor(16) as pool:
            self._entries = {name: entry for header in pool.map(_read_header, urls) for name, entry in header.items()}
        self.shapes: Shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.checksums = {name: entry.checksum for name, entry in self._entries.items()}

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        bytes_read = _read_into(_bytes_of(tensor), entry.url, entry.start)
        if bytes_read != tensor.nbytes or entry.checksum not in (None, _checksum(tensor)):
            raise CorruptFile(f"{entry.url} is damaged: the bytes of {name} are not those that were written")
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _read_into(buffer: memoryview, url: str, start: int) -> int:
    """Fills `buffer` with the bytes of the file at `url` from `start` on, and returns how many there were."""

    def read_local(fs: AbstractFileSystem, path: str) -> int:
        with fs.open(path, "rb") as file:
            file.seek(start)
            return int(file.readinto(buffer))

    if storage.is_local(url):
        return storage.call("read", url, read_local)
    data = storage.read_range(url, start, start + len(buffer)) if len(buffer) else b""
    if len(data) == len(buffer):
        buffer[:] = data
    return len(data)


def write_tensors(url: str, tensors: dict[str, Tensor]) -> None:
    """Writes `tensors` to `url` as one ordinary safetensors file, with their checksums in its metadata."""
    checksums = json.dumps({name: _checksum(tensor) for name, tensor in tensors.items()})

    def fill(path: Path) -> None:
        # The library makes files that only their owner can read, and a lab shares its models.
        path.touch()
        mode = path.stat().st_mode
        try:
            save_file(tensors, path, metadata={"crc32": checksums})
        except SafetensorError as error:
            match = re.search(r"os error (\d+)", str(error))
            if not match:
                raise
            number = int(match[1])
            raise OSError(number, os.strerror(number)) from None
        path.chmod(mode)

    storage.write_with(url, fill)


def group_names(shapes: Shapes, max_values: int) -> list[list[str]]:
    """Splits the names of `shapes`, in order, into groups of at most `max_values` values, or of one larger tensor."""
    groups: list[list[str]] = []
    room = 0
    for name, shape in shapes.items():
        if not groups or math.prod(shape) > room:
            groups.append([])
            room = max_values
        groups[-1].append(name)
        room -= math.prod(shape)
    return groups


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    """Returns the shape of each of `tensors`. Tensors that are read on demand are not read for this."""
    return getattr(tensors, "shapes", None) or {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def check_shapes(wanted: Shapes, found: Shapes, origin: str) -> None:
    """Raises a UserError unless the shapes `found` in `origin` are exactly the `wanted` ones.

    A weight that was left at its random start would load cleanly, and the model would act badly.
    """
    problems = {
        "missing": [name for name in wanted if name not in found],
        "extra": [name for name in found if name not in wanted],
        "of another shape": [
            f"{name} {list(found[name])} instead of {list(shape)}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
    }
    lines = [f"  {len(names)} {kind}: {format_list(names, 4)}" for kind, names in problems.items() if names]
    if lines:
        raise UserError("\n".join([f"the tensors of {origin} do not fit the model:", *lines]))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _checksum(tensor: Tensor) -> str:
    return f"{zlib.crc32(_bytes_of(tensor)):08x}"


def _read_header(url: str) -> dict[str, _Entry]:
    try:
        size = storage.call("read", url, lambda fs, path: fs.size(path))
        start = 8 + int.from_bytes(storage.read_range(url, 0, 8), "little") if size else 8
        if start > min(size, MAX_HEADER_BYTES):
            raise ValueError("it has no safetensors header")
        header = json.loads(storage.read_range(url, 8, start))
        checksums = json.loads((header.pop("__metadata__", None) or {}).get("crc32", "{}"))
        entries = {}
        for name, item in header.items():
            first, end = item["data_offsets"]
            dtype = DTYPES[item["dtype"]]
            shape = tuple(item["shape"])
            if start + end > size or end - first != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"it is cut short at {name}")
            entries[name] = _Entry(url, start + first, dtype, shape, checksums.get(name))
    except FileNotFoundError:
        raise CorruptFile(f"{url} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptFile(f"{url} cannot be read as weights: {error}") from None
    return entries
