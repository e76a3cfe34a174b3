"""Readers of datasets: LeRobot, HDF5 demos, plain videos, and those that other packages add."""

from wamkit.data_prep.sources.base import READERS, SourceReader
from wamkit.data_prep.sources.describe import describe_source
from wamkit.data_prep.sources.discover import FoundSource, fetch_source, find_sources
from wamkit.data_prep.sources.episodes import BrokenEpisode, EpisodeRows, FrameRequest, SourceEpisode
from wamkit.data_prep.sources.folder import SourceFolder

__all__ = [
    "READERS",
    "BrokenEpisode",
    "EpisodeRows",
    "FoundSource",
    "FrameRequest",
    "SourceEpisode",
    "SourceFolder",
    "SourceReader",
    "describe_source",
    "fetch_source",
    "find_sources",
]
