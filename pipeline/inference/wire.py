"""openpi's messages: msgpack, in which a NumPy array is a map of its bytes, dtype and shape."""

import re
from itertools import count
from typing import Any, TypeVar

import msgpack
import numpy as np

from wamkit.configs.errors import UserError

# A byte of msgpack can become fifty of Python, so lists and maps are bounded as well as the message.
MAX_CONTAINERS = 256
MAX_ITEMS = 4096

Container = TypeVar("Container")


def pack(message: dict[str, Any]) -> bytes:
    return msgpack.packb(message, default=_from_numpy)


def unpack(data: bytes | str) -> dict[str, Any]:
    seen = count(1)

    def counted(container: Container) -> Container:
        if next(seen) > MAX_CONTAINERS:
            raise ValueError(f"it has over {MAX_CONTAINERS} lists and maps; send images as NumPy arrays")
        return container

    try:
        message = msgpack.unpackb(
            data,
            object_hook=lambda found: _to_numpy(counted(found)),
            list_hook=counted,
            max_array_len=MAX_ITEMS,
            max_map_len=MAX_ITEMS,
        )
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise UserError(f"the message is not msgpack as openpi writes it: {error!s:.200}") from None
    if not isinstance(message, dict):
        raise UserError(f"the message should be a map, not {type(message).__name__}")
    return message


def picture_box(camera_size: tuple[int, ...], padded_size: tuple[int, ...]) -> tuple[slice, slice]:
    """The rows and columns that openpi's `resize_with_pad` fills; the rest is black."""
    ratio = max(side / room for side, room in zip(camera_size, padded_size, strict=True))
    sides = [max(1, int(side / ratio)) for side in camera_size]
    rows, columns = (slice((r - s) // 2, (r - s) // 2 + s) for s, r in zip(sides, padded_size, strict=True))
    return rows, columns


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _to_numpy(found: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in found:
        return found[b"data"]
    if b"__ndarray__" not in found:
        return found
    # Never objects, whose bytes would be taken for pointers.
    if not re.fullmatch(r"[<>|=]?[biufSU][1-9]\d{0,5}", found[b"dtype"]):
        raise ValueError(f"an array has the dtype {found[b'dtype']:.20}")
    return np.frombuffer(found[b"data"], found[b"dtype"]).reshape(found[b"shape"])
