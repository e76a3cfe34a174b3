"""openpi's message format: msgpack, in which a NumPy array is a map of its bytes, dtype and shape."""

import re
from itertools import count
from typing import Any, TypeVar

import msgpack
import numpy as np

from .errors import ClientError

# A byte of msgpack can become fifty bytes of Python objects, so lists and maps are bounded as well as the message.
MAX_CONTAINERS = 256
MAX_ITEMS = 4096

_Container = TypeVar("_Container")


def pack(message: dict[str, Any]) -> bytes:
    """Returns the bytes of `message`, which may hold NumPy arrays and scalars."""
    return msgpack.packb(message, default=_from_numpy)


def unpack(data: bytes | str) -> dict[str, Any]:
    """Returns the message in `data`, which need not be trusted. Anything malformed raises a `ClientError`."""
    containers = count(1)

    def counted(container: _Container) -> _Container:
        if next(containers) > MAX_CONTAINERS:
            raise ValueError(f"it has over {MAX_CONTAINERS} lists and maps; send images as NumPy arrays")
        return container

    try:
        message = msgpack.unpackb(
            data,
            object_hook=lambda fields: _to_numpy(counted(fields)),
            list_hook=counted,
            max_array_len=MAX_ITEMS,
            max_map_len=MAX_ITEMS,
        )
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise ClientError(f"the message is not msgpack as openpi writes it: {error!s:.200}") from None
    if not isinstance(message, dict):
        raise ClientError(f"the message should be a map, not {type(message).__name__}")
    return message


def _from_numpy(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise ClientError(f"a message cannot hold a {type(value).__name__}; use NumPy arrays, numbers, text and lists")
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def _to_numpy(fields: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in fields:
        return fields[b"data"]
    if b"__ndarray__" not in fields:
        return fields
    # Arrays of objects are refused, since their bytes would be taken for pointers.
    if not re.fullmatch(r"[<>|=]?[biufSU][1-9]\d{0,5}", fields[b"dtype"]):
        raise ValueError(f"an array has the dtype {fields[b'dtype']:.20}")
    return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
