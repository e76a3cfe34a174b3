"""Named tensors in safetensors files at any URL, each of which can be read by itself."""

import ctypes
import json
import math
import mmap
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wamkit.configs.errors import CorruptFile, UserError, format_list
from wamkit.configs.system import bulk, storage

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # An install without dependencies gets the same values, about 15 times more slowly.
    from zlib import crc32

Shapes = dict[str, tuple[int, ...]]

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
READERS = 16
HUGE_PAGE = 1 << 21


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
        with ThreadPoolExecutor(READERS) as pool:
            self._entries = {name: entry for header in pool.map(_read_header, urls) for name, entry in header.items()}
        self.shapes: Shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.checksums = {name: entry.checksum for name, entry in self._entries.items()}

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        tensor = new_tensor(entry.shape, entry.dtype)
        self.read_into(name, tensor)
        return tensor

    @torch.inference_mode()  # The destination may have been made in this mode, by another thread.
    def read_into(self, name: str, destination: Tensor) -> None:
        """Reads the tensor `name` into a contiguous `destination` of its shape, which may have any device and type.

        Raises:
            CorruptFile: The stored bytes are damaged, and so `destination` must not be used.
        """
        entry = self._entries[name]
        values = destination.view(math.prod(entry.shape))
        if values.is_cpu and values.dtype == entry.dtype:
            deque(self._read_blocks(name, [values]), maxlen=0)
            return
        done = 0
        for block in self._read_blocks(name, _staging_blocks(entry, pinned=values.is_cuda)):
            # Left to itself, `copy_` would cast on the CPU.
            values[done : done + len(block)].copy_(block if block.dtype == values.dtype else block.to(values.device))
            done += len(block)

    def check(self, name: str) -> None:
        """Reads the tensor `name` without keeping it, and raises CorruptFile if it is damaged."""
        deque(self._read_blocks(name, _staging_blocks(self._entries[name])), maxlen=0)

    def _read_blocks(self, name: str, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Fills each of `blocks` with the next values of the tensor `name`, and yields it. Then checks the whole."""
        entry = self._entries[name]
        position = entry.start
        checksum = 0
        for block in blocks:
            position += bulk.read_into(_bytes_of(block), entry.url, position)
            checksum = crc32(_bytes_of(block), checksum)
            yield block
        is_whole = position == entry.start + math.prod(entry.shape) * entry.dtype.itemsize
        if not is_whole or entry.checksum not in (None, f"{checksum:08x}"):
            raise CorruptFile(f"{entry.url} is damaged: the bytes of {name} are not those that were written")

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _staging_blocks(entry: _Entry, pinned: bool = False) -> Iterator[Tensor]:
    """Yields one small buffer again and again, until it has had room for all the values of `entry`."""
    total = math.prod(entry.shape)
    size = bulk.BLOCK_BYTES // entry.dtype.itemsize
    if pinned:
        # PyTorch keeps pinned memory for reuse. With one size, that is just one block for each thread.
        buffer = torch.empty(size, dtype=entry.dtype, device="cpu", pin_memory=True)
    else:
        buffer = new_tensor([min(size, total)], entry.dtype)
    return (buffer[: total - start] for start in range(0, total, size))


def new_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Does what `torch.empty` does. On the host it asks for huge pages, since small ones fill slower than a disk."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= 2 * HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(tensor.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return tensor


def write_tensors(url: str, tensors: dict[str, Tensor]) -> None:
    """Writes contiguous CPU `tensors` to `url` as one ordinary safetensors file, with checksums in its metadata."""
    buffers = {name: _bytes_of(tensor) for name, tensor in tensors.items()}
    checksums = {name: f"{crc32(buffer):08x}" for name, buffer in buffers.items()}
    header: dict[str, Any] = {"__metadata__": {"crc32": json.dumps(checksums)}}
    codes = {dtype: code for code, dtype in DTYPES.items()}
    # This is the library's own order, which aligns each tensor to its type.
    names = sorted(tensors, key=lambda name: (list(codes).index(tensors[name].dtype), name))
    end = 0
    for name in names:
        offsets = [end, end + len(buffers[name])]
        header[name] = {"dtype": codes[tensors[name].dtype], "shape": tensors[name].shape, "data_offsets": offsets}
        end = offsets[1]
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    bulk.write_buffers(url, [memoryview(len(text).to_bytes(8, "little") + text), *(buffers[name] for name in names)])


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
