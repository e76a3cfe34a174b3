"""Reads the parquet files of LeRobot datasets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wamkit.data_prep.sources.episodes import BrokenEpisode, parsing
from wamkit.data_prep.sources.folder import SourceFolder


@contextmanager
def open_table(folder: SourceFolder, path: str) -> Iterator[pq.ParquetFile]:
    with folder.open(path) as file, parsing(path):
        # With a buffer, a large row group of images is streamed rather than read whole.
        yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def read_columns(folder: SourceFolder, path: str, columns: Sequence[str]) -> pa.Table:
    """Those of the columns that the file has."""
    with open_table(folder, path) as file:
        present = [name for name in dict.fromkeys(columns) if name in file.schema_arrow.names]
        return file.read(present, use_threads=False)


def read_records(folder: SourceFolder, path: str) -> Iterator[dict[str, Any]]:
    """The rows of a table of metadata, parquet or JSON lines, without their statistics."""
    if path.endswith(".jsonl"):
        yield from folder.read_json_lines(path)
        return
    with open_table(folder, path) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("stats")]
        for batch in file.iter_batches(1024, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def numbers(table: pa.Table, name: str) -> np.ndarray:
    """A column of numbers, or of lists of them to any depth, as float64 [rows, values]. A null becomes NaN."""
    if name not in table.column_names:
        raise BrokenEpisode(f"its table has no column {name}")
    values = table[name].combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise BrokenEpisode(f"{name} is missing in some rows, or not of one size")
        values = values.flatten()
    if not any(test(values.type) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)):
        raise BrokenEpisode(f"{name} holds {values.type}, not numbers")
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).reshape(len(table), -1)


def read_cells(folder: SourceFolder, path: str, column: str, rows: Sequence[int]) -> Iterator[Any]:
    """One column's entries in the ascending `rows`, a few in memory at a time."""
    with open_table(folder, path) as file:
        if column not in file.schema_arrow.names:
            raise BrokenEpisode(f"{path} has no column {column}")
        ends = np.cumsum([0] + [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
        first = int(np.searchsorted(ends, rows[0], "right")) - 1
        batches = file.iter_batches(32, range(first, file.num_row_groups), [column], use_threads=False)
        start, cells = int(ends[first]), pa.array([])
        for row in rows:
            while row >= start + len(cells):
                start, cells = start + len(cells), next(batches)[column]
            yield cells[row - start].as_py()
