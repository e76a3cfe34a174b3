"""The study file: which models are trained on which splits, and how each is scored."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from wamkit.configs.base import CommaList, Frozen, Proportion, Text
from wamkit.configs.errors import UserError, suggest
from wamkit.configs.evaluation import EvalSettings
from wamkit.configs.files import (
    PRESETS,
    Layer,
    is_download,
    preset_files,
    read_layers,
    read_yaml,
    refuse_downloaded_code,
    resolve_config,
)
from wamkit.configs.keys import dotted, parse_overrides
from wamkit.configs.load import validate
from wamkit.configs.system import storage

STUDIES = PRESETS / "studies"
ParadigmName = Literal["latent", "explicit", "simple"]
# These become the names of folders.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,59}$")]
# `full:` with nothing after it is null to YAML.
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


def _as_splits(value: Any) -> Any:
    """A column that adds no options may just name its split."""
    return {value: None} if isinstance(value, str | int) else value


Column = Annotated[dict[Name, Options], Field(min_length=1), BeforeValidator(_as_splits)]


class StudyEval(EvalSettings):
    """The options of one `wam eval`."""

    benchmark: Text

    @model_validator(mode="after")
    def _check_robotwin(self) -> Self:
        # Otherwise a model would be scored on whatever RoboTwin has played so far.
        if self.benchmark == "robotwin" and not (self.groups and (self.tasks or self.follows_paper)):
            raise ValueError("robotwin needs `groups`, and either `tasks` or `protocol: paper`")
        return self


class Recording(Frozen):
    tasks: Annotated[CommaList[Text], Field(min_length=1)]
    demos: PositiveInt


class Ablations(Frozen):
    """Each value is a row, on the first seed."""

    columns: Annotated[CommaList[Name], Field(min_length=1)]
    video_steps: CommaList[PositiveInt] = ()  # of the explicit model, when it acts
    p: CommaList[Proportion] = ()  # of a simple model
    future: CommaList[Literal["zeros", "queries"]] = ()


class Study(Frozen):
    title: Text
    config: Text = "tiny"
    settings: Options = {}  # noqa: RUF012 (pydantic copies it)
    record: Recording | None = None  # Meta-World demos to make, if no data is given
    paradigms: Annotated[CommaList[ParadigmName], Field(min_length=1)] = ("latent", "explicit", "simple")
    seeds: Annotated[CommaList[NonNegativeInt], Field(min_length=1, max_length=100)] = (0,)
    splits: Annotated[dict[Name, Options], Field(min_length=1, max_length=100)]
    eval: Options = {}  # noqa: RUF012
    # A column pools its splits' models, each scored with these options on top of `eval`.
    columns: Annotated[dict[Name, Column], Field(min_length=1)]
    ablations: Ablations | None = None
    # Success in percent, by paradigm and column, for where the paper's setting is the same.
    paper: dict[ParadigmName, dict[Name, Annotated[float, Field(ge=0, le=100)]]] = {}  # noqa: RUF012

    def test(self, column: str, split: str) -> StudyEval:
        return validate(StudyEval, self.eval | self.columns[column][split], f"eval with columns.{column}.{split}")

    @model_validator(mode="after")
    def _check(self) -> Self:
        for column, splits in self.columns.items():
            _require_known("split", list(splits), list(self.splits), f"columns.{column}")
        if unused := [split for split in self.splits if not any(split in used for used in self.columns.values())]:
            raise ValueError(f"no column scores the split {unused[0]}; add one, or remove the split")
        _require_known("column", self.ablations.columns if self.ablations else (), list(self.columns), "ablations")
        _require_known("column", [name for row in self.paper.values() for name in row], list(self.columns), "paper")
        lists = {"paradigms": self.paradigms, "seeds": self.seeds} | dict(self.ablations or {})
        if repeated := [key for key, values in lists.items() if len(set(values)) < len(values)]:
            raise ValueError(f"{repeated[0]} names a value twice")
        return self


def _require_known(kind: str, names: Sequence[str], known: Sequence[str], where: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{where} names the {kind} {name}, which the study lacks; {suggest(name, known)}")


def load_study(name: str, overrides: Sequence[str] = ()) -> Study:
    """Reads and checks a study.

    Args:
        name: One of wamkit's studies, or the path or URL of a study file.
        overrides: The `key=value` words that its runs will get. They are not applied here, but a downloaded study
            may name code in a key that they replace.
    """
    shipped = preset_files(STUDIES)
    url = shipped.get(name) or storage.absolute(name)
    if not storage.exists(url):
        order = "the study comes first, before the data, and a preset goes under `config:` in a study file"
        raise UserError(f"{name} is neither a file nor a study of wamkit's; {suggest(name, shipped)} ({order})")
    file_stem = url.rpartition("/")[2].rsplit(".", 1)[0]
    study = validate(Study, {"title": file_stem} | read_yaml(url), name)
    study = study.model_copy(update={"config": resolve_config(study.config, url)})
    if is_download(url):
        _refuse_code(study, url, overrides)
    return study


def _refuse_code(study: Study, url: str, overrides: Sequence[str]) -> None:
    """Raises a UserError if the study, which was downloaded from `url`, names code to import."""
    shared = [*read_layers(study.config, download=url), Layer(dotted(study.settings), download=url)]
    typed = Layer(parse_overrides(overrides))
    refuse_downloaded_code([*shared, typed])
    for split in study.splits.values():
        refuse_downloaded_code([Layer(dotted(split), download=url), typed])
    eval_options = [options for column in study.columns.values() for options in column.values()]
    if any(":" in str(options.get("benchmark")) for options in [study.eval, *eval_options]):
        raise UserError(
            f"{url} names code to import in benchmark, which a downloaded file may not do; "
            "if you trust that code, save a copy of the study and name the copy on the command line"
        )
