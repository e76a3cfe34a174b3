"""Statistics that can be merged, so that those of any set of episodes are known without reading its frames."""

from collections.abc import Sequence

import numpy as np

from wamkit.configs.spec import Statistics
from wamkit.data_prep.shards.layout import moments_row


def measure(values: np.ndarray) -> np.ndarray:
    """Returns the moments of `values` [frames, size], as one record."""
    rows = np.zeros(len(values), moments_row(values.shape[1]))
    rows["count"] = 1
    rows["min"] = rows["max"] = rows["mean"] = values
    return merge(rows)


def merge(rows: np.ndarray) -> np.ndarray:
    """Returns one record with the moments of all frames that the records in `rows` describe."""
    merged = np.zeros((), rows.dtype)
    rows = rows[rows["count"] > 0]
    if len(rows):
        counts = rows["count"][:, None]
        merged["count"] = counts.sum()
        merged["min"] = rows["min"].min(0)
        merged["max"] = rows["max"].max(0)
        # It is measured from the minimum, so that a constant value has exactly itself as mean and no spread.
        above = rows["mean"] - merged["min"]
        mean = (counts * above).sum(0) / counts.sum()
        merged["mean"] = merged["min"] + mean
        merged["m2"] = (rows["m2"] + counts * (above - mean) ** 2).sum(0)
    return merged


def statistics(tables: Sequence[np.ndarray], size: int) -> Statistics:
    """Returns the statistics of all records in `tables`, leaving out any table that is not of `size` values."""
    row_type = moments_row(size)
    merged = merge(np.concatenate([np.zeros(0, row_type), *(rows for rows in tables if rows.dtype == row_type)]))
    std = np.sqrt(merged["m2"] / max(int(merged["count"]), 1))
    return Statistics(**{name: merged[name].tolist() for name in ("min", "max", "mean")}, std=std.tolist())
