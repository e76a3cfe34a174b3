"""The shard format: WebDataset tars of windows and text, an index for each source, and versioned manifests."""

from wamkit.data_prep.markers import is_shard_set
from wamkit.data_prep.shards.dataset import Dataset
from wamkit.data_prep.shards.layout import (
    EpisodeRecord,
    Part,
    ShardManifest,
    Source,
    StoredSource,
    is_format_1,
    latest,
)
from wamkit.data_prep.shards.reader import ShardSet
from wamkit.data_prep.shards.versions import check_claim, claim, commit
from wamkit.data_prep.shards.writer import TextWriter, WindowWriter, missing_parts

__all__ = [
    "Dataset",
    "EpisodeRecord",
    "Part",
    "ShardManifest",
    "ShardSet",
    "Source",
    "StoredSource",
    "TextWriter",
    "WindowWriter",
    "check_claim",
    "claim",
    "commit",
    "is_format_1",
    "is_shard_set",
    "latest",
    "missing_parts",
]
