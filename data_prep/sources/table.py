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
    """Opens the parquet file `path` in `folder`. Damage that is found while it is open raises `BrokenEpisode`."""
    with folder.open(path) as file, parsing(path):
        # With a buffer, a large row group of images is streamed rather than read whole.
        yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def read_columns(folder: SourceFolder, path: str, columns: Sequence[str]) -> pa.Table:
    """Returns those of the `columns` that the parquet file `path` has."""
    with open_table(folder, path) as file:
        present = [name for name in dict.fromkeys(columns) if name in file.schema_arrow.names]
        return file.read(present, use_threads=False)


def read_records(folder: SourceFolder, path: str) -> Iterator[dict[str, Any]]:
    """Yields the rows of the metadata table `path`, which is parquet or JSON lines, without statistics."""
    if path.endswith(".jsonl"):
        yield from folder.read_json_lines(path)
        return
    with open_table(folder, path) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("stats")]
        for batch in file.iter_batches(1024, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def numeric_column(table: pa.Table, name: str) -> np.ndarray:
    """Returns the column `name`, of numbers or nested lists of them, as float64 [rows, values]. Nulls are NaN."""
    if name not in table.column_names:
        raise BrokenEpisode(f"its table has no column {name}")
    values = table[name].combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise BrokenEpisode(f"{name} is missing in some rows, or not of one size")
        values = values.flatten()
    if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)):
        raise BrokenEpisode(f"{name} holds {values.type}, not numbers")
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False).reshape(len(table), -1)


def read_cells(folder: SourceFolder, path: str, column: str, rows: Sequence[int]) -> Iterator[Any]:
    """Yields the entries of `column` in the ascending `rows` of the file `path`, holding only a few at a time."""
    with open_table(folder, path) as file:
        if column not in file.schema_arrow.names:
            raise BrokenEpisode(f"{path} has no column {column}")
        group_starts = np.cumsum(
            [0] + [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        )
        first_group = int(np.searchsorted(group_starts, rows[0], "right")) - 1
        batches = file.iter_batches(32, range(first_group, file.num_row_groups), [column], use_threads=False)
        start = int(group_starts[first_group])
        cells = pa.array([])
        for row in rows:
            while row >= start + len(cells):
                start = start + len(cells)
                cells = next(batches)[column]
            yield cells[row - start].as_py()
