"""Fills the Hub cache with what a job will need; or, offline, checks that it is there."""

from collections.abc import Sequence

from wamkit.configs.settings import Settings
from wamkit.data_prep.encoders import fetch_encoders
from wamkit.data_prep.sources import fetch_source
from wamkit.pipeline.training.initial_weights import locate_initial_weights


def fetch_all(sources: Sequence[str], settings: Settings) -> None:
    """Downloads all that preparing `sources` and training with `settings` would download."""
    fetch_for_prepare(sources, settings, offline=False)
    if settings.model.init:
        locate_initial_weights(settings.model.init)


def fetch_for_prepare(sources: Sequence[str], settings: Settings, offline: bool) -> None:
    """Downloads the Hub datasets among `sources`, and the encoders. With `offline`, it only looks in the cache."""
    for source in sources:
        fetch_source(source, offline)
    fetch_encoders(settings.prepare.encoders, offline)
