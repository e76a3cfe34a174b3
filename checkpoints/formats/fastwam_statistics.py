"""Fast-WAM's and Simple-WAM's `dataset_stats.json`, which holds the statistics that normalise actions and states."""

import json

from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.spec import Statistics
from wamkit.configs.system import storage

FIGURES = ("min", "max", "mean", "std")


def read_statistics(url: str) -> tuple[Statistics, Statistics]:
    """Returns the statistics of the action and of the state, from the file at `url`."""
    content = storage.read_json(url)
    return _read_part(content, "action", url), _read_part(content, "state", url)


def _read_part(content: dict, part: str, url: str) -> Statistics:
    try:
        values = {name: content[part]["default"][f"global_{name}"] for name in FIGURES}
    except (KeyError, TypeError):
        raise UserError(f"{url} needs {part}.default.global_min, global_max, global_mean and global_std") from None
    statistics = validate(Statistics, values, f"{url}, {part}")
    if len({len(row) for row in values.values()}) > 1:
        raise UserError(f"the {part} statistics in {url} differ in length")
    return statistics


def write_statistics(url: str, action: Statistics, state: Statistics) -> None:
    """Writes the statistics of the `action` and the `state` to `url`, as `read_statistics` reads them."""
    content = {}
    for part, statistics in [("action", action), ("state", state)]:
        content[part] = {"default": {f"global_{name}": getattr(statistics, name) for name in FIGURES}}
    storage.write_bytes(url, json.dumps(content, indent=1).encode())
