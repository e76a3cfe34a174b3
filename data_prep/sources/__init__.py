"""Readers of datasets: LeRobot, HDF5 demos and plain videos."""

from wamkit.data_prep.sources.describe import describe_source
from wamkit.data_prep.sources.discover import FoundSource, fetch_source, find_sources

__all__ = ["FoundSource", "describe_source", "fetch_source", "find_sources"]
