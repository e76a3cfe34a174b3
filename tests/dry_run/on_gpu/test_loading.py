"""A model's files reach the GPU through a few pinned blocks."""

import null_cuda
import torch

from wamkit.checkpoints.reading import copy_tensors
from wamkit.checkpoints.tensors import READERS, TensorFiles, write_tensors
from wamkit.configs.system import bulk


def test_each_block_is_one_copy_from_pinned_memory_and_is_cast_on_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "BLOCK_BYTES", 1 << 16)
    stored = {str(number): torch.ones(40_000) for number in range(100)}  # three blocks each
    write_tensors(str(tmp_path / "t"), stored)
    pinned = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    for dtype, casts in ((torch.float32, 0), (torch.bfloat16, 300)):
        destinations = {name: torch.empty(40_000, dtype=dtype, device="cuda") for name in stored}
        with null_cuda.logged(tmp_path / "launches") as log:
            copy_tensors(TensorFiles([str(tmp_path / "t")]), destinations)
        assert log["copy", "from host"] == 300 and log.total() == 300 + casts
    assert 0 < torch.cuda.host_memory_stats()["allocated_bytes.current"] - pinned <= READERS * bulk.BLOCK_BYTES
