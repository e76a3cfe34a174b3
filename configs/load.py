"""Reads settings: the defaults, then a preset or file, then `dotted.key=value` overrides."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError

from wamkit.configs import storage
from wamkit.configs.errors import UserError, some, suggest
from wamkit.configs.settings import Settings

PRESETS = Path(__file__).with_name("presets")
MAX_FILE_BYTES = 1 << 20
# Setting one of these unsets the other, so that `train.steps=100` works over a preset that gives epochs.
RIVALS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
KEYS = [f"{section}.{name}" for section, values in Settings().model_dump().items() for name in values]

Model = TypeVar("Model", bound=BaseModel)


def load_settings(
    config: str = "tiny", overrides: Sequence[str] = (), layers: Sequence[dict[str, Any]] = ()
) -> Settings:
    """`layers` are in the form of a file, and come between the file and the overrides."""
    values: dict[str, Any] = {}
    for layer in [*_layers(config, ()), *map(dotted, layers), parse_overrides(overrides)]:
        values |= {RIVALS[key]: None for key in RIVALS if layer.get(key) is not None} | layer
    nested: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        if key not in KEYS:
            raise UserError(f"unknown setting {key}; {_hint(key)}")
        section, name = key.split(".")
        nested.setdefault(section, {})[name] = value
    return validate(Settings, nested)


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
        return f"choose from {some((f'{section}.{other}' for other in names), 20)}"
    hint = suggest(key, KEYS)
    return hint if hint.startswith("did") else f"a key is SECTION.NAME, in {some(Settings.model_fields, 20)}"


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
    fs, path = storage.locate(url)
    if fs.isfile(path) and fs.size(path) > MAX_FILE_BYTES:
        raise UserError(f"{url} is over 1 MiB, too large for a file of settings")
    content = _parse_yaml(storage.read_bytes(url), url)
    if not isinstance(content, dict):
        raise UserError(f"{url} should hold `key: value` lines")
    return content


def _parse_yaml(text: bytes | str, origin: str) -> Any:
    try:
        # YAML 1.2 refuses repeated keys, reads 1e-4 as a number and leaves 4:00:00 as text.
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error).splitlines()[0]
        raise UserError(f"{origin} is not valid YAML: {cause}") from None


def _presets() -> dict[str, str]:
    return {path.stem: str(path) for path in sorted(PRESETS.glob("*.yaml"))}


def beside(url: str, config: str) -> str:
    """A file that is named in the file at `url` is looked for from that file's folder."""
    is_relative = config not in _presets() and storage.is_local(config) and not config.startswith(("/", "~"))
    return storage.join(url.rpartition("/")[0], config) if is_relative and Path(config).suffix else config


def _layers(config: str, seen: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    presets = _presets()
    url = presets.get(config) or storage.absolute(config)
    if url in seen:
        raise UserError(f"{config} extends itself")
    if not storage.exists(url):
        raise UserError(f"{config} is neither a file nor a preset; {suggest(config, presets)}")
    content = read_yaml(url)
    parents = content.pop("extends", None) or []
    for parent in map(str, parents if isinstance(parents, list) else [parents]):
        yield from _layers(beside(url, parent), (*seen, url))
    yield dotted(content)


def dotted(content: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for section, value in content.items():
        if section in Settings.model_fields and isinstance(value, dict | None):
            flat |= {f"{section}.{key}": item for key, item in (value or {}).items()}
        else:
            flat[str(section)] = value
    return flat


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    return dict(map(_parse_override, overrides))


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{override} is not a setting; write key=value, such as train.steps=100")
    # Other values stay text until their field's type is known, so `run.dir=007` names the folder 007.
    structured = text == "null" or (text.startswith(("[", "{")) and not text.startswith("{task}"))
    return key.strip(), _parse_yaml(text, override) if structured else text
