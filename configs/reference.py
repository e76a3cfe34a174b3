"""The reference of all settings, made from the fields' own descriptions. `wam settings` prints it."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from wamkit.configs.cluster import Cluster
from wamkit.configs.evaluation import EvalSettings
from wamkit.configs.files import preset_files, read_yaml
from wamkit.configs.keys import FIELDS, dotted
from wamkit.configs.load import DEFAULT_CONFIG
from wamkit.configs.serve import ServeSettings
from wamkit.configs.settings import Settings
from wamkit.configs.study import STUDIES, Study

# The settings that are not those of a run, by the word that `wam settings` takes for them.
OTHER_SETTINGS: dict[str, type[BaseModel]] = {
    "cluster": Cluster,
    "study": Study,
    "eval": EvalSettings,
    "serve": ServeSettings,
}
ABOUT_DEFAULTS = (
    f"A command with no `--config` uses the `{DEFAULT_CONFIG}` preset, not the bare defaults. A default applies where "
    "neither the preset nor you set the key. Each key is listed with the presets whose own files set it; a preset "
    "also has the values of those that it extends."
)
_INTRODUCTION = f"""# Settings

<!-- `wam settings --markdown > docs/settings.md` writes this page. Edit the descriptions in configs/ instead. -->

This page lists every setting: those of a run, the keys of a [cluster file](#cluster) and of a [study file](#study),
and the options of [`wam eval`](#eval) and [`wam serve`](#serve). The [glossary](glossary.md) defines the terms.

```sh
wam settings train                            # describes the keys that begin with "train"
wam settings presets                          # lists the presets
wam settings --config libero train.steps=100  # shows the values that a command with these words would use
```

A run's settings start from the defaults. `--config` then applies a preset or a YAML file of your own, and `key=value`
words on the command line apply last. A file can build on presets and on other files:

```yaml
extends: libero  # a preset, another file, or a list of them
model:
  paradigm: latent
train.steps: 5000
```

- `null` unsets a key. A blank value is refused, and so is a setting of yours that would have no effect.
- On the command line, write a list as `a,b` or `'[a, b]'`, and a mapping as `'{{a: 1}}'`.
- A file from the Hub or the web may not name code (`module:Name`). Give such a key on the command line.

{ABOUT_DEFAULTS}"""
_HEADER = ["Key", "Type", "Default", "Description"]
_TYPE_NAMES = {
    bool: "true or false",
    int: "integer",
    float: "number",
    str: "text",
    tuple: "list",
    dict: "mapping",
    NoneType: "null",
}
_LONGEST_PRESET_VALUE = 50


class Entry(NamedTuple):
    """One setting, with every part as text."""

    key: str
    type: str  # its type, or its choices
    default: str | None  # None if it has no default
    description: str
    presets: dict[str, list[str]]  # the presets that set it, by the value that they give


def run_entries() -> list[Entry]:
    """Returns an entry for each key of `Settings`."""
    presets: dict[str, dict[str, list[str]]] = {key: {} for key in FIELDS}
    for name, path in preset_files().items():
        content = read_yaml(path)
        content.pop("extends", None)
        for key, value in dotted(content).items():
            text = _format_value(value)
            if len(text) > _LONGEST_PRESET_VALUE:
                text = "a list"
            presets[key].setdefault(text, []).append(name)
    return [_entry(key, field, presets[key]) for key, field in FIELDS.items()]


def other_entries(topic: str) -> list[Entry]:
    """Returns an entry for each key or command-line option of `topic`, which is one of `OTHER_SETTINGS`."""
    entries = list(_entries_of(OTHER_SETTINGS[topic]))
    if topic in ("eval", "serve"):
        return [entry._replace(key=f"--{entry.key.replace('_', '-')}") for entry in entries]
    return entries


def _entries_of(model: type[BaseModel], prefix: str = "") -> Iterator[Entry]:
    for name, field in model.model_fields.items():
        yield _entry(prefix + name, field, {})
        for option in get_args(field.annotation):
            if isinstance(option, type) and issubclass(option, BaseModel):
                yield from _entries_of(option, f"{prefix}{name}.")


def _entry(key: str, field: FieldInfo, presets: dict[str, list[str]]) -> Entry:
    default = None if field.is_required() else _format_value(field.default)
    return Entry(key, _type_name(field.annotation), default, " ".join((field.description or "").split()), presets)


def _type_name(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _type_name(arguments[0])
    if origin is Literal:
        return f"{', '.join(arguments[:-1])} or {arguments[-1]}"
    if origin in (Union, UnionType):
        return ", or ".join(map(_type_name, arguments))
    return _TYPE_NAMES.get(origin or annotation, "mapping")


def format_values(settings: Settings) -> dict[str, str]:
    """Returns the value of each dotted key of `settings`, as it would be written in a YAML file."""
    return {key: _format_value(value) for key, value in dotted(settings.model_dump(mode="json")).items()}


def _format_value(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_plain_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value)
    if is_plain_word and value.lower() not in ("null", "true", "false"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def preset_summaries() -> dict[str, str]:
    """Returns the summary of each preset, which is the comment on its file's first line."""
    return _first_comments(preset_files())


def study_summaries() -> dict[str, str]:
    """Returns the summary of each of wamkit's own studies, which is the comment on its file's first line."""
    return _first_comments(preset_files(STUDIES))


def _first_comments(paths: dict[str, str]) -> dict[str, str]:
    first_lines = {name: Path(paths[name]).read_text("utf-8").partition("\n")[0] for name in sorted(paths)}
    return {name: line.removeprefix("# ") for name, line in first_lines.items()}


def markdown_page() -> str:
    """Returns the text of docs/settings.md."""
    preset_rows = [[f"`{name}`", summary] for name, summary in preset_summaries().items()]
    parts = [_INTRODUCTION, "## Presets", _table(["Preset", "What it is for"], preset_rows)]
    entries = run_entries()
    for section, settings in Settings():
        rows = [[*_row(entry), _presets_cell(entry)] for entry in entries if entry.key.startswith(f"{section}.")]
        parts += [f"## {section}", _summary(type(settings)), _table([*_HEADER, "Presets"], rows)]
    for topic, model in OTHER_SETTINGS.items():
        parts += [f"## {topic}", _summary(model), _table(_HEADER, map(_row, other_entries(topic)))]
    return "\n\n".join(parts) + "\n"


def _summary(model: type[BaseModel]) -> str:
    return inspect.cleandoc(model.__doc__ or "")


def _row(entry: Entry) -> list[str]:
    default = f"`{entry.default}`" if entry.default else ""
    description = re.sub(r"docs/([\w/]+\.md)", r"[\1](\1)", entry.description)
    return [f"`{entry.key}`", entry.type, default, description]


def _presets_cell(entry: Entry) -> str:
    return "; ".join(f"`{value}` in {', '.join(names)}" for value, names in entry.presets.items())


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
