"""Fills the Hub cache with what a job will need; or, offline, checks that it is there."""

from collections.abc import Sequence

from wamkit.configs.settings import Settings
from wamkit.data_prep.encoders import fetch_encoders
from wamkit.data_prep.sources import fetch_source


def fetch_for_prepare(sources: Sequence[str], settings: Settings, offline: bool) -> None:
    for source in sources:
        fetch_source(source, offline)
    fetch_encoders(settings.prepare.encoders, offline)
