"""The shard format: WebDataset tars of windows and text, an index for each source, and versioned manifests."""

from wamkit.data_prep.shards.layout import EpisodeRecord, Part, ShardManifest, Source, StoredSource, latest
from wamkit.data_prep.shards.reader import ShardSet
from wamkit.data_prep.shards.versions import check_claim, claim, commit
from wamkit.data_prep.shards.writer import TextWriter, WindowWriter, missing_parts

__all__ = [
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
    "latest",
    "missing_parts",
]
