"""From shards to batches: splits, the mix, the shuffle and the loader."""
