"""Recognises a shard set by its files. This lies outside `shards`, so that `wam inspect` need not import torch."""

from wamkit.configs.system import storage

MANIFEST = "manifest.json"
SETTINGS = "settings.json"


def is_shard_set(url: str) -> bool:
    """Returns whether `url` is an output of `wam prepare`, finished or not.

    It asks the store, so a caller that must work offline should not pass an `hf://` URL.
    """

    def has(*names: str) -> bool:
        return all(storage.exists(storage.join(url, name)) for name in names)

    return has(MANIFEST, "index") or has(SETTINGS, "parts")
