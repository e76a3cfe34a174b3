"""Reads settings: the defaults, then a preset or file, then `dotted.key=value` overrides."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.configs.yaml_text import parse_yaml

PRESETS = Path(__file__).with_name("presets")
MAX_FILE_BYTES = 1 << 20
MAX_EXTENDS = 20
# Setting one of these unsets the other, so that `train.steps=100` works over a preset that gives epochs.
RIVALS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
KEYS = [f"{section}.{name}" for section, values in Settings().model_dump().items() for name in values]

Model = TypeVar("Model", bound=BaseModel)


def load_settings(
    config: str = "tiny", overrides: Sequence[str] = (), layers: Sequence[dict[str, Any]] = ()
) -> Settings:
    """`layers` are in the form of a file, and come between the file and the overrides."""
    values: dict[str, Any] = {}
    files = [layer for _, layer in _layers(config, ())]
    for layer in [*files, *map(dotted, layers), parse_overrides(overrides)]:
        values |= {RIVALS[key]: None for key in RIVALS if layer.get(key) is not None} | layer
    nested: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        if key not in KEYS:
            raise UserError(f"unknown setting {key}; {_hint(key)}")
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = value
    return validate(Settings, nested)


def chosen_keys(config: str, overrides: Sequence[str]) -> dict[str, int]:
    """The keys that the user set, each with the number of the last layer that did; later layers have higher ones.

    A preset's keys are left out, as are those of a file that lists every setting, which is a record that wamkit wrote.
    """
    presets = _presets().values()
    files = [layer for url, layer in _layers(config, ()) if url not in presets and not layer.keys() >= set(KEYS)]
    return {key: number for number, layer in enumerate([*files, parse_overrides(overrides)]) for key in layer}


def _hint(key: str) -> str:
    if "=" in key:
        return f"in a file, write {key.replace('=', ': ', 1)}"
    if len(same_end := [name for name in KEYS if name.split(".")[1] == key.split(".")[-1]]) == 1:
        return f"did you mean {same_end[0]}?"
    section, _, name = key.partition(".")
    # Without the section, whose letters would make every key in it look alike.
    if names := [other.split(".")[1] for other in KEYS if other.split(".")[0] == section]:
        if nearest := get_close_matches(name.lower(), names, n=1):
            return f"did you mean {section}.{nearest[0]}?"
        return f"choose from {format_list((f'{section}.{other}' for other in names), 20)}"
    hint = suggest(key, KEYS)
    return hint if hint.startswith("did") else f"a key is SECTION.NAME, in {format_list(Settings.model_fields, 20)}"


def validate(kind: type[Model], values: Any, origin: str | None = None) -> Model:
    """`values` as a `kind`, or a short error that names each wrong key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "value_error":
                problems.append(str(problem["ctx"]["error"]))
            elif problem["type"] == "extra_forbidden":
                hint = f"; {suggest(key, kind.model_fields)}" if len(problem["loc"]) == 1 else ""
                problems.append(f"unknown setting {key}{hint}")
            elif problem["type"] == "missing":
                problems.append(f"{key} is missing")
            else:
                problems.append(f"{key}={problem['input']!r:.100}: {problem['msg'].removeprefix('Input ')}")
        raise UserError((f"{origin}: " if origin else "") + "\n".join(problems)) from None


def read_yaml(url: str) -> dict[str, Any]:
    if storage.is_file(url) and storage.size(url) > MAX_FILE_BYTES:
        raise UserError(f"{url} is over 1 MiB, too large for a file of settings")
    content = parse_yaml(storage.read_bytes(url), url)
    if not isinstance(content, dict):
        raise UserError(f"{url} should hold `key: value` lines")
    return content


def _presets() -> dict[str, str]:
    return {path.stem: str(path) for path in sorted(PRESETS.glob("*.yaml"))}


def beside(url: str, config: str) -> str:
    """A file that is named in the file at `url` is looked for from that file's folder."""
    is_relative = config not in _presets() and storage.is_local(config) and not config.startswith(("/", "~"))
    return storage.join(url.rpartition("/")[0], config) if is_relative and Path(config).suffix else config


def _layers(config: str, seen: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The URL and the settings of each file, after those of the files that it extends."""
    presets = _presets()
    url = presets.get(config) or storage.absolute(config)
    if url in seen or len(seen) > MAX_EXTENDS:
        raise UserError(f"{config} extends itself")
    if not storage.exists(url):
        nearest = "".join(f"; did you mean {name}?" for name in get_close_matches(config.lower(), presets, n=1))
        raise UserError(f"{config} is neither a file nor a preset{nearest}\nThe presets: {', '.join(presets)}")
    content = read_yaml(url)
    parents = content.pop("extends", None) or []
    for parent in map(str, parents if isinstance(parents, list) else [parents]):
        yield from _layers(beside(url, parent), (*seen, url))
    yield url, dotted(content)


def dotted(content: dict[str, Any]) -> dict[str, Any]:
    """Settings in the form of a file, by their dotted keys."""
    flat: dict[str, Any] = {}
    for section, value in content.items():
        if section in Settings.model_fields and isinstance(value, dict | None):
            items = {f"{section}.{key}": item for key, item in (value or {}).items()}
        else:
            items = {str(section): value}
        if twice := [key for key in items if key in flat and flat[key] != items[key]]:
            raise UserError(f"{twice[0]} is given twice, under its section and by its full name; remove one")
        flat |= items
    return flat


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    return dict(map(_parse_override, overrides))


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals:
        raise UserError(f"{override} is not a setting; write key=value, such as train.steps=100")
    if not text.strip():
        raise UserError(f"{key} is blank (is a shell variable unset?); write null to unset it, or [] for an empty list")
    if text == "null":
        return key, None
    if key in KEYS and text.startswith(("[", "{")):
        section, name = key.split(".")
        if _is_collection(type(getattr(Settings(), section)).model_fields[name].annotation):
            return key, parse_yaml(text, f"{override:.100}")
    # Other values stay text until their field's type is known, so `run.dir=007` names the folder 007.
    return key, text


def _is_collection(annotation: Any) -> bool:
    kind = get_origin(annotation) or annotation
    is_one = isinstance(kind, type) and issubclass(kind, tuple | dict | BaseModel)
    return is_one or any(map(_is_collection, get_args(annotation)))
