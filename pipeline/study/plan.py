"""Spells a study out as runs and evaluations, and says where in its folder each one goes."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.keys import dotted, parse_overrides
from wamkit.configs.load import load_layers, validate
from wamkit.configs.settings import Settings
from wamkit.configs.stored import upgrade_override, upgrade_settings
from wamkit.configs.study import Study
from wamkit.configs.system import storage
from wamkit.configs.system.hub import is_folder
from wamkit.data_prep.encoders import TINY
from wamkit.pipeline.study.video_stage import VIDEO_MODEL, VIDEO_STAGE, check_stage, stage_settings
from wamkit.pipeline.training.resume import EXECUTION_KEYS, defines_run

VERSION = 2
PLAN = "study.json"
MAX_RUNS = 2000
_KEYS_SET_BY_STUDY = ("run.dir", "run.seed", "model.paradigm", "model.p", "model.video_steps", "model.future")
# A single run may continue with another rate or length. That would make a study's runs unlike, so only these may vary.
_EXECUTION_SETTINGS = (*(f"train.{name}" for name in EXECUTION_KEYS), "prepare.part_windows")
Table = Literal["paradigms", "video_steps", "p", "future"]


class Row(Frozen):
    """A row in one of the report's tables.

    Attributes:
        table: The table that has the row.
        label: The row's name in that table.
        model: The name of its runs. Rows that are trained alike share their runs.
        settings: The training settings that set it apart.
        video_steps: The video passes when it acts, if they are not the model's own number.
    """

    table: Table
    label: str
    model: str
    settings: dict[str, Any]
    video_steps: int | None = None

    @property
    def policy_name(self) -> str:
        """The name of the model as it acts in this row, such as `explicit@3`."""
        return f"{self.model}@{self.video_steps}" if self.video_steps else self.model


class Cell(NamedTuple):
    """One evaluation of one run."""

    model: str
    video_steps: int | None
    column: str
    split: str
    seed: int

    @property
    def run(self) -> str:
        """The run's folder, relative to the study's."""
        return f"runs/{self.split}/{self.model}/seed-{self.seed}"

    @property
    def folder(self) -> str:
        """The evaluation's folder, relative to the study's."""
        suffix = f".video-steps-{self.video_steps}" if self.video_steps else ""
        return f"{self.run}/eval/{self.column}{suffix}"


class StudyPlan(Frozen):
    """A study with its rows spelt out. It is stored in the study's folder, so that a report needs nothing else."""

    study: Study
    rows: tuple[Row, ...]
    overrides: tuple[str, ...]  # These come from the command line.

    @property
    def paper(self) -> dict[str, dict[str, float]]:
        """The published figures, unless the command line has changed what is trained."""
        is_changed = any(map(shapes_result, parse_overrides(self.overrides)))
        return {} if is_changed else {str(name): row for name, row in self.study.paper.items()}

    def loading(self) -> dict[str, Any]:
        """Returns the options of `Policy.from_pretrained` that the study's settings imply."""
        settings = shared_settings(self.study, self.overrides)
        options: dict[str, Any] = {}
        if settings.launch.device != "auto":
            options["device"] = settings.launch.device
        encoders = settings.prepare.encoders
        if encoders != TINY and is_folder(encoders):
            options["encoders"] = storage.absolute(encoders)
        return options

    def columns(self, table: Table) -> Sequence[str]:
        """Returns the names of the columns of `table`."""
        ablations = self.study.ablations
        return ablations.columns if ablations and table != "paradigms" else list(self.study.columns)

    def cells(self, row: Row, column: str) -> list[Cell]:
        """Returns the evaluations that are pooled into one figure, that of `row` in `column`."""
        seeds = self.study.seeds if row.table == "paradigms" else self.study.seeds[:1]
        splits = self.study.columns[column]
        return [Cell(row.model, row.video_steps, column, split, seed) for seed in seeds for split in splits]

    def row_cells(self, row: Row) -> list[Cell]:
        """Returns the evaluations of `row` in all columns of its table."""
        return [cell for column in self.columns(row.table) for cell in self.cells(row, column)]

    def runs(self) -> dict[str, list[Cell]]:
        """Returns each run's evaluations. Runs are ordered by seed, so that an unfinished study has a full table."""
        cells = [cell for row in self.rows for cell in self.row_cells(row)]

        def order(cell: Cell) -> tuple[bool, int]:
            is_ablation = cell.model not in self.study.paradigms
            return is_ablation, self.study.seeds.index(cell.seed)

        runs: dict[str, list[Cell]] = {}
        for cell in sorted(dict.fromkeys(cells), key=order):
            runs.setdefault(cell.run, []).append(cell)
        return runs

    def all_cells(self) -> list[Cell]:
        """Returns every evaluation of the study, in the order of `runs`."""
        return [cell for cells in self.runs().values() for cell in cells]

    def options(self, cell: Cell) -> dict[str, Any]:
        """Returns the options of the `wam eval` that plays `cell`."""
        test = self.study.test(cell.column, cell.split)
        # Each seed meets episodes of its own, so that pooling seeds pools independent episodes.
        own_seed = {"seed": cell.seed} if not test.follows_paper and test.benchmark != "robotwin" else {}
        return own_seed | test.model_dump(mode="json", exclude_unset=True)

    def settings(self, cell: Cell, out: str, shards: str) -> Settings:
        """Returns the training settings of `cell`, in a study whose folder is `out` and whose data is `shards`."""
        model = next(row.settings for row in self.rows if row.model == cell.model)
        own = model | {"run.dir": storage.join(out, cell.run), "run.seed": cell.seed, "data.shards": shards}
        if self.study.video_stage is not None:
            own["model.init"] = storage.join(out, VIDEO_MODEL)
        return shared_settings(self.study, self.overrides, self.study.splits[cell.split], own)

    def video_settings(self, out: str, shards: str) -> Settings:
        """Returns the training settings of the video stage. The arguments are those of `settings`."""
        own = stage_settings(self.study, storage.join(out, VIDEO_STAGE), shards)
        return shared_settings(self.study, self.overrides, self.study.video_stage, own)


def shared_settings(
    study: Study, overrides: Sequence[str], split: dict[str, Any] | None = None, own: dict[str, Any] | None = None
) -> Settings:
    """Returns the settings that all runs of `study` share, or with a `split`'s and a run's `own`, that run's."""
    return load_layers(study.config, [study.settings, split or {}, parse_overrides(overrides), own or {}])


def shapes_result(key: str) -> bool:
    """Returns whether the setting `key` changes what a run learns, as opposed to how it is executed."""
    return defines_run(key) or (key.startswith(("train.", "prepare.")) and key not in _EXECUTION_SETTINGS)


def plan_study(study: Study, overrides: Sequence[str]) -> StudyPlan:
    """Returns the plan for `study`, with the command line's `overrides` for every run.

    Raises:
        UserError: A setting is in the wrong place or would blur the comparison, or there are too many runs.
    """
    _check_settings(study, parse_overrides(overrides))
    if study.video_stage is not None:
        check_stage(study, parse_overrides(overrides))
    model = shared_settings(study, overrides).model
    if (model.p, model.video_steps, model.future) != (None, None, "noise"):
        raise UserError(f"{study.config} sets model.p, video_steps or future, and so would blur the paradigms")
    plan = StudyPlan(study=study, rows=tuple(_rows(study, model.action_steps)), overrides=tuple(overrides))
    count = len(plan.runs())
    if count > MAX_RUNS:
        raise UserError(f"this study has {count:,} runs, and the limit is {MAX_RUNS:,}; split it")
    return plan


def _check_settings(study: Study, overridden: dict[str, Any]) -> None:
    for key in overridden:
        if key.partition(".")[0] in Study.model_fields:
            raise UserError(f"{key} belongs in the study file; the command line takes the runs' settings")
    splits = {name: dotted(split) for name, split in study.splits.items()}
    for key in _KEYS_SET_BY_STUDY:
        if any(key in layer for layer in (dotted(study.settings), overridden, *splits.values())):
            raise UserError(f"a study sets {key} for each of its runs; leave it out")
    for name, split in splits.items():
        for key in split:
            if key.startswith(("prepare.", "data.shards")):
                raise UserError(f"all splits share one set of shards; move {key} from splits.{name} to `settings`")
            if key.startswith("data.") and key in overridden:
                raise UserError(f"{key} is what makes the split {name}; change it in the study file")


def _rows(study: Study, action_steps: int) -> Iterator[Row]:
    for name in study.paradigms:
        yield Row(table="paradigms", label=name, model=name, settings={"model.paradigm": name})
    ablations = study.ablations
    if not ablations:
        return
    explicit = {"model.paradigm": "explicit"}
    simple = {"model.paradigm": "simple"}
    for steps in ablations.video_steps:
        if steps > action_steps:
            raise UserError(f"ablations.video_steps has {steps}, but a chunk has {action_steps} steps")
        changed = None if steps == action_steps else steps
        yield Row(table="video_steps", label=str(steps), model="explicit", settings=explicit, video_steps=changed)
    for p in ablations.p:
        if p == Settings().model.row.p:
            yield Row(table="p", label=f"{p:g}", model="simple", settings=simple)
        else:
            yield Row(table="p", label=f"{p:g}", model=f"simple-p{p:g}", settings=simple | {"model.p": p})
    if ablations.future:
        yield Row(table="future", label="noise", model="simple", settings=simple)
    for future in ablations.future:
        yield Row(table="future", label=future, model=f"simple-{future}", settings=simple | {"model.future": future})


def read_plan(out: str) -> StudyPlan | None:
    """Returns the plan that is stored in the study's folder `out`, or None if there is none."""
    url = storage.join(out, PLAN)
    if not storage.exists(url):
        return None
    content, version = storage.read_versioned_manifest(url, "study", VERSION)
    plan = validate(StudyPlan, content, url)
    if version == 1:
        _rename_paper_protocol(plan.study)
    return _with_present_keys(plan)


def write_plan(out: str, plan: StudyPlan) -> None:
    """Stores `plan` in the study's folder `out`."""
    storage.write_manifest(storage.join(out, PLAN), "study", VERSION, plan.model_dump(mode="json"))


def _rename_paper_protocol(study: Study) -> None:
    """Version 1 gave the name `paper` to the protocol that is now `paper-like`."""
    column_options = [options for column in study.columns.values() for options in column.values()]
    for options in (study.eval, *column_options):
        if options.get("protocol") == "paper":
            options["protocol"] = "paper-like"


def _with_present_keys(plan: StudyPlan) -> StudyPlan:
    """A stored study may name settings as an earlier release did."""
    splits = {name: upgrade_settings(split) for name, split in plan.study.splits.items()}
    study = plan.study.model_copy(update={"settings": upgrade_settings(plan.study.settings), "splits": splits})
    return plan.model_copy(update={"study": study, "overrides": tuple(map(upgrade_override, plan.overrides))})
