"""Reading and writing tensors in blocks and on several threads."""

import errno
import fcntl
import json
import os
import threading
import zlib
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from wamkit.checkpoints import reading
from wamkit.checkpoints.tensors import TensorFiles, write_tensors
from wamkit.configs.errors import CorruptFile
from wamkit.configs.system import bulk, storage
from wamkit.pipeline.training import transfer

BLOCK = 8192
TENSORS = {
    "several blocks": torch.randn(70, 99, generator=torch.Generator().manual_seed(0)),
    "odd": torch.arange(5, dtype=torch.bfloat16),
    "half": torch.arange(3, dtype=torch.float16),
    "one block": torch.arange(BLOCK / 4),
    "empty": torch.zeros(0, 3),
    "ä scalar": torch.tensor(2.0),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(bulk, "BLOCK_BYTES", BLOCK)


@pytest.fixture(params=["disk", "s3"])
def file(request, tmp_path):
    url = f"{request.getfixturevalue('s3') if request.param == 's3' else tmp_path}/t.safetensors"
    write_tensors(url, TENSORS)
    return url


def librarys_bytes():
    sums = {name: zlib.crc32(tensor.view(-1).view(torch.uint8).numpy()) for name, tensor in TENSORS.items()}
    return safetensors.torch.save(TENSORS, {"crc32": json.dumps({name: f"{n:08x}" for name, n in sums.items()})})


def destinations(dtype=None):
    return {name: torch.full_like(tensor, torch.nan, dtype=dtype) for name, tensor in TENSORS.items()}


def test_a_file_has_the_bytes_that_the_library_and_zlib_give(file):
    assert storage.read_bytes(file) == librarys_bytes()


@pytest.mark.parametrize("refuses", ["the flag", "each write", "long writes"])
def test_a_file_system_without_direct_writes_gets_the_same_bytes(tmp_path, monkeypatch, refuses):
    control, write = fcntl.fcntl, os.write

    def refuse_flag(file, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct I/O")
        return control(file, command, flags)

    def refuse_write(descriptor, block):
        if control(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "no direct I/O")
        return write(descriptor, block)

    with monkeypatch.context() as patch:
        if refuses == "the flag":
            patch.setattr(fcntl, "fcntl", refuse_flag)
        else:
            patch.setattr(os, "write", refuse_write if refuses == "each write" else lambda fd, b: write(fd, b[:5000]))
        write_tensors(str(tmp_path / "t"), TENSORS)
    assert (tmp_path / "t").read_bytes() == librarys_bytes()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float32])
def test_tensors_are_copied_and_cast(file, dtype):
    expected = {name: tensor.to(dtype or tensor.dtype) for name, tensor in TENSORS.items()}
    for source in (TensorFiles([file]), dict(TensorFiles([file]))):
        with torch.inference_mode():
            copies = destinations(dtype)
            reading.copy_tensors(source, copies)
        torch.testing.assert_close(copies, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_pinned_block_is_not_filled_again_before_the_gpu_has_it(tmp_path, dtype):
    stored = {str(number): torch.randn(100_000) for number in range(40)}
    write_tensors(str(tmp_path / "t"), stored)
    copies = {name: torch.empty(100_000, dtype=dtype, device="cuda") for name in stored}
    reading.copy_tensors(TensorFiles([str(tmp_path / "t")]), copies)
    assert all(torch.equal(copies[name].cpu(), tensor.to(dtype)) for name, tensor in stored.items())


@pytest.mark.parametrize("damage", ["a bit in a middle block", "cut after opening"])
def test_every_way_of_reading_finds_damage(file, damage):
    tensors = TensorFiles([file])
    reading.verify(tensors)
    content = bytearray(storage.read_bytes(file))
    content[3 * BLOCK] ^= 1
    storage.write_bytes(file, bytes(content[: 3 * BLOCK] if damage == "cut after opening" else content))
    if damage == "cut after opening":  # Wan's files have no checksums.
        tensors._entries = {name: entry._replace(checksum=None) for name, entry in tensors._entries.items()}
    for read in (
        lambda: reading.verify(tensors),
        lambda: reading.copy_tensors(tensors, destinations()),
        lambda: reading.copy_tensors(tensors, destinations(torch.bfloat16)),
        lambda: list(reading.read_ahead(tensors.__getitem__, tensors.shapes)),
    ):
        with pytest.raises(CorruptFile, match="the bytes of several blocks"):
            read()


def test_reading_ahead_is_concurrent_ordered_and_bounded(monkeypatch):
    monkeypatch.setattr(reading, "AHEAD_VALUES", 30)
    shapes = {str(number): (100 if number == 5 else 10,) for number in range(9)}
    first_three = threading.Barrier(3, timeout=30)
    begun = []

    def read(name):
        begun.append(int(name))
        if int(name) < 3:
            first_three.wait()
        return int(name)

    # A tensor that is larger than the allowance is read alone.
    furthest = [2, 3, 4, 4, 4, 5, 8, 8, 8]
    for number, (value, limit) in enumerate(zip(reading.read_ahead(read, shapes), furthest, strict=True)):
        assert value == number and max(begun) <= limit


def test_ranks_read_equal_shares_of_weights_and_biases(monkeypatch):
    monkeypatch.setattr(transfer.dist, "broadcast", lambda *_: None)
    shapes = {f"{layer}.{part}": shape for layer in range(16) for part, shape in [("weight", (9, 9)), ("bias", (9,))]}
    shares = [[], [], [], []]
    for rank, share in enumerate(shares):
        ranks = SimpleNamespace(rank=rank, world=len(shares), device="cpu")
        list(transfer.broadcast_load(lambda name, s=share: s.append(name) or torch.ones(shapes[name]), shapes, ranks))
    assert sorted(name for share in shares for name in share) == sorted(shapes)
    assert [sum(name.endswith("weight") for name in share) for share in shares] == [4] * 4
