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
# The names of splits and columns become the names of folders.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,59}$")]
# YAML reads `full:` with nothing after it as null.
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


def _as_splits(value: Any) -> Any:
    """Lets a column that adds no options be just the name of its split."""
    return {value: None} if isinstance(value, str | int) else value


Column = Annotated[dict[Name, Options], Field(min_length=1), BeforeValidator(_as_splits)]


class StudyEval(EvalSettings):
    """The options of one `wam eval` in a study."""

    benchmark: Text = Field(
        description="The benchmark: `metaworld`, `libero`, `libero-plus`, `robotwin`, another registered name, or "
        "`module:Name` for a class of your own (docs/extending.md)."
    )

    @model_validator(mode="after")
    def _check_robotwin(self) -> Self:
        # Otherwise a model would be scored on whatever RoboTwin has played so far.
        if self.benchmark == "robotwin" and not (self.groups and (self.tasks or self.follows_paper)):
            raise ValueError("robotwin needs `groups`, and either `tasks` or `protocol: paper`")
        return self


class Recording(Frozen):
    """The Meta-World demos that a study records for itself."""

    tasks: Annotated[CommaList[Text], Field(min_length=1)] = Field(description="The Meta-World tasks to record.")
    demos: PositiveInt = Field(description="The number of demos to record of each task.")


class Ablations(Frozen):
    """The ablations of a study. Each value adds a row to the report, which uses the first seed only."""

    columns: Annotated[CommaList[Name], Field(min_length=1)] = Field(
        description="The columns in which the ablations are scored."
    )
    video_steps: CommaList[PositiveInt] = Field(
        default=(),
        description="The numbers of video passes with which the explicit model is scored. These train nothing.",
    )
    p: CommaList[Proportion] = Field(
        default=(), description="The values of `model.p` to try. Each trains a simple model."
    )
    future: CommaList[Literal["zeros", "queries"]] = Field(
        default=(), description="The values of `model.future` to try. Each trains a simple model."
    )


class Study(Frozen):
    """The study file, which `wam study` takes. It says which models are trained and how each is scored."""

    title: Text = Field(description="The title of the report. If you leave it out, it is the file's name.")
    config: Text = Field(
        default="tiny",
        description="The preset or settings file that every run starts from. A relative path starts from the study "
        "file's folder.",
    )
    settings: Options = Field(
        default={}, description="Settings for every run, on top of `config`, as dotted keys or in sections."
    )
    record: Recording | None = Field(
        default=None, description="The Meta-World demos to record when the command is given no data."
    )
    video_stage: dict[str, Any] | None = Field(
        default=None,
        description="If it is given, one model is first trained on the data's video alone, and every run starts from "
        "it. It holds that training's own settings, on top of `settings`, as in `{train.steps: 2500}`.",
    )
    paradigms: Annotated[CommaList[ParadigmName], Field(min_length=1)] = Field(
        default=("latent", "explicit", "simple"),
        description="The paradigms to compare. Each is trained on each split with each seed.",
    )
    seeds: Annotated[CommaList[NonNegativeInt], Field(min_length=1, max_length=100)] = Field(
        default=(0,),
        description="The seeds of the runs. A seed also draws the few-shot demos and, unless `eval` fixes them, the "
        "episodes.",
    )
    splits: Annotated[dict[Name, Options], Field(min_length=1, max_length=100)] = Field(
        description="The splits to train on, by name, each with the settings that make it, as in `{full: {}, few: "
        "{data.demos_per_task: 5}}`."
    )
    eval: Options = Field(
        default={},
        description="The options of `wam eval` for every column, as in `{benchmark: metaworld, trials: 10}`.",
    )
    columns: Annotated[dict[Name, Column], Field(min_length=1)] = Field(
        description="The columns of the report, by name. Each names one split, or maps several splits to their own "
        "options on top of `eval`, and then pools their episodes."
    )
    ablations: Ablations | None = Field(default=None, description="The ablations to run, if any.")
    paper: dict[ParadigmName, dict[Name, Annotated[float, Field(ge=0, le=100)]]] = Field(
        default={}, description="Published success rates to show beside yours, in percent, by paradigm and column."
    )

    def test(self, column: str, split: str) -> StudyEval:
        """Returns the options with which `column` scores the models of `split`."""
        return validate(StudyEval, self.eval | self.columns[column][split], f"eval with columns.{column}.{split}")

    @model_validator(mode="after")
    def _check(self) -> Self:
        for column, splits in self.columns.items():
            _require_known("split", list(splits), list(self.splits), f"columns.{column}")
        for split in self.splits:
            if not any(split in splits for splits in self.columns.values()):
                raise ValueError(f"no column scores the split {split}; add one, or remove the split")
        if self.ablations:
            _require_known("column", self.ablations.columns, list(self.columns), "ablations")
        for scores in self.paper.values():
            _require_known("column", list(scores), list(self.columns), "paper")
        lists = {"paradigms": self.paradigms, "seeds": self.seeds} | dict(self.ablations or {})
        for key, values in lists.items():
            if len(set(values)) < len(values):
                raise ValueError(f"{key} names a value twice")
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
    for settings in [*study.splits.values(), study.video_stage or {}]:
        refuse_downloaded_code([Layer(dotted(settings), download=url), typed])
    eval_options = [options for column in study.columns.values() for options in column.values()]
    if any(":" in str(options.get("benchmark")) for options in [study.eval, *eval_options]):
        raise UserError(
            f"{url} names code to import in benchmark, which a downloaded file may not do; "
            "if you trust that code, save a copy of the study and name the copy on the command line"
        )
