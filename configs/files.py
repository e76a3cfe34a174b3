"""Finds and reads files of settings: wamkit's presets, the user's own files, and the files that those extend."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from wamkit.configs.errors import UserError
from wamkit.configs.keys import dotted
from wamkit.configs.stored import lists_every_setting, upgrade_settings
from wamkit.configs.system import storage
from wamkit.configs.yaml_text import parse_yaml

PRESETS = Path(__file__).with_name("presets")
MAX_FILE_BYTES = 1 << 20
MAX_EXTENDS = 20
# The settings whose value may be `module:Name`. `prepare.sources` has a `reader` for each source.
CODE_KEYS = ("train.objective", "train.callbacks", "prepare.reader", "prepare.sources")


class Layer(NamedTuple):
    """The settings of one file or one set of overrides. A later layer replaces the values of an earlier one."""

    values: dict[str, Any]  # by dotted key
    is_chosen: bool = True  # False for a preset, and for a record that wamkit wrote
    download: str | None = None  # the downloaded file that holds these values, or that led to them


def preset_files(folder: Path = PRESETS) -> dict[str, str]:
    """Returns the path of each YAML file in `folder`, by the preset's name."""
    return {path.stem: str(path) for path in sorted(folder.glob("*.yaml"))}


def read_yaml(url: str) -> dict[str, Any]:
    """Returns the `key: value` lines of the YAML file at `url`."""
    if storage.is_file(url) and storage.size(url) > MAX_FILE_BYTES:
        raise UserError(f"{url} is over 1 MiB, too large for a file of settings")
    content = parse_yaml(storage.read_bytes(url), url)
    if not isinstance(content, dict):
        raise UserError(f"{url} should hold `key: value` lines")
    return content


def resolve_config(config: str, named_in: str) -> str:
    """Returns where to find `config`. A relative path starts from the folder of the file `named_in`."""
    is_relative = config not in preset_files() and storage.is_local(config) and not config.startswith(("/", "~"))
    if is_relative and Path(config).suffix:
        return storage.join(named_in.rpartition("/")[0], config)
    return config


def read_layers(config: str, download: str | None = None, extended_by: tuple[str, ...] = ()) -> Iterator[Layer]:
    """Yields the layers of a preset or file: first those of the files that it extends, then its own.

    Args:
        config: A preset's name, a path or a URL.
        download: The downloaded file that named `config`, if one did.
        extended_by: The URLs of the files that led here, by which a cycle is found.
    """
    presets = preset_files()
    url = presets.get(config) or storage.absolute(config)
    if url in extended_by or len(extended_by) > MAX_EXTENDS:
        raise UserError(f"{config} extends itself")
    if not storage.exists(url):
        nearest = get_close_matches(config.lower(), presets, n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise UserError(f"{config} is neither a file nor a preset{hint}\nThe presets: {', '.join(presets)}")
    if is_download(url):
        download = url
    content = read_yaml(url)
    parents = content.pop("extends", None) or []
    if not isinstance(parents, list):
        parents = [parents]
    for parent in parents:
        yield from read_layers(resolve_config(str(parent), url), download, (*extended_by, url))
    values = dotted(content)
    if lists_every_setting(values):
        yield Layer(upgrade_settings(values), is_chosen=False, download=download)
    else:
        yield Layer(values, is_chosen=url not in presets.values(), download=download)


def is_download(url: str) -> bool:
    """Returns whether `url` is on the Hub or the web, where someone else may have written the file."""
    # fsspec chains protocols with `::`, as in `simplecache::https://…`.
    return bool(re.search(r"(^|::)(hf|https?|ftp|github|gist)://", url, re.IGNORECASE))


def refuse_downloaded_code(layers: list[Layer]) -> None:
    """Raises a UserError if a downloaded layer names code to import, and no later layer replaces that value."""
    for key in CODE_KEYS:
        last = next((layer for layer in reversed(layers) if key in layer.values), None)
        if last and last.download and _names_code(key, last.values[key]):
            raise UserError(
                f"{last.download} names code to import in {key}, which a downloaded file may not do; "
                f"if you trust that code, give {key} on the command line"
            )


def _names_code(key: str, value: Any) -> bool:
    if key != "prepare.sources":
        return ":" in str(value)
    sources = value.values() if isinstance(value, Mapping) else []
    return any(":" in str(source.get("reader")) for source in sources if isinstance(source, Mapping))
