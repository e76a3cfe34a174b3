"""Spells a study out as runs and evaluations, and says where in its folder each one goes."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.load import dotted, load_layers, parse_overrides, validate
from wamkit.configs.settings import Settings
from wamkit.configs.study import Study
from wamkit.configs.system import storage
from wamkit.configs.system.hub import is_folder
from wamkit.data_prep.encoders import TINY
from wamkit.pipeline.training.resume import EXECUTION_KEYS, defines_run

VERSION = 2
PLAN = "study.json"
MAX_RUNS = 2000
OWN_KEYS = ("run.dir", "run.seed", "model.paradigm", "model.p", "model.video_steps", "model.future")
# A single run may go on under another rate or length. In a study, that would make its cells unlike, so only these may.
FREE = (*(f"train.{name}" for name in EXECUTION_KEYS), "prepare.part_windows")
Table = Literal["paradigms", "video_steps", "p", "future"]


class Row(Frozen):
    table: Table
    label: str
    model: str  # names its runs; rows that train alike share them
    settings: dict[str, Any]
    video_steps: int | None = None  # when acting, if not the model's own

    @property
    def actor(self) -> str:
        return self.model + (f"@{self.video_steps}" if self.video_steps else "")


class Cell(NamedTuple):
    """One evaluation of one run."""

    model: str
    video_steps: int | None
    column: str
    split: str
    seed: int

    @property
    def run(self) -> str:
        return f"runs/{self.split}/{self.model}/seed-{self.seed}"

    @property
    def folder(self) -> str:
        return f"{self.run}/eval/{self.column}" + (f".video-steps-{self.video_steps}" if self.video_steps else "")


class StudyPlan(Frozen):
    """It is stored in the study's folder, so that a report needs nothing else."""

    study: Study
    rows: tuple[Row, ...]
    overrides: tuple[str, ...]  # from the command line

    @property
    def paper(self) -> dict[str, dict[str, float]]:
        """The published figures, unless the command line has changed what is trained."""
        is_changed = any(map(shapes_result, parse_overrides(self.overrides)))
        return {} if is_changed else {str(name): row for name, row in self.study.paper.items()}

    def loading(self) -> dict[str, Any]:
        """Options of `Policy.from_pretrained`."""
        settings = shared_settings(self.study, self.overrides)
        device, encoders = settings.launch.device, settings.prepare.encoders
        loading = {} if device == "auto" else {"device": device}
        return loading | ({"encoders": storage.absolute(encoders)} if encoders != TINY and is_folder(encoders) else {})

    def columns(self, table: Table) -> Sequence[str]:
        ablations = self.study.ablations
        return ablations.columns if ablations and table != "paradigms" else list(self.study.columns)

    def cells(self, row: Row, column: str) -> list[Cell]:
        seeds = self.study.seeds if row.table == "paradigms" else self.study.seeds[:1]
        splits = self.study.columns[column]
        return [Cell(row.model, row.video_steps, column, split, seed) for seed in seeds for split in splits]

    def runs(self) -> dict[str, list[Cell]]:
        """Each run's evaluations. One seed comes whole before the next, so an unfinished study has a full table."""
        cells = [cell for row in self.rows for column in self.columns(row.table) for cell in self.cells(row, column)]
        runs: dict[str, list[Cell]] = {}
        seeds, paradigms = self.study.seeds, self.study.paradigms
        for cell in sorted(dict.fromkeys(cells), key=lambda c: (c.model not in paradigms, seeds.index(c.seed))):
            runs.setdefault(cell.run, []).append(cell)
        return runs

    def options(self, cell: Cell) -> dict[str, Any]:
        """Of its `wam eval`."""
        test = self.study.test(cell.column, cell.split)
        # Each seed meets episodes of its own, so that pooling seeds pools independent episodes.
        own_seed = {"seed": cell.seed} if not test.follows_paper and test.benchmark != "robotwin" else {}
        return own_seed | test.model_dump(mode="json", exclude_unset=True)

    def settings(self, cell: Cell, out: str, shards: str) -> Settings:
        """Of its run."""
        model = next(row.settings for row in self.rows if row.model == cell.model)
        own = model | {"run.dir": storage.join(out, cell.run), "run.seed": cell.seed, "data.shards": shards}
        return shared_settings(self.study, self.overrides, self.study.splits[cell.split], own)


def shared_settings(
    study: Study, overrides: Sequence[str], split: dict[str, Any] | None = None, own: dict[str, Any] | None = None
) -> Settings:
    return load_layers(study.config, [study.settings, split or {}, parse_overrides(overrides), own or {}])


def shapes_result(key: str) -> bool:
    return defines_run(key) or (key.startswith(("train.", "prepare.")) and key not in FREE)


def plan_study(study: Study, overrides: Sequence[str]) -> StudyPlan:
    given, splits = parse_overrides(overrides), {name: dotted(split) for name, split in study.splits.items()}
    if other := [key for key in given if key.partition(".")[0] in Study.model_fields]:
        raise UserError(f"{other[0]} belongs in the study file; the command line takes the runs' settings")
    for key in OWN_KEYS:
        if any(key in layer for layer in (dotted(study.settings), given, *splits.values())):
            raise UserError(f"a study sets {key} for each of its runs; leave it out")
    for name, split in splits.items():
        for key in split:
            if key.startswith(("prepare.", "data.shards")):
                raise UserError(f"all splits share one set of shards; move {key} from splits.{name} to `settings`")
            if key.startswith("data.") and key in given:
                raise UserError(f"{key} is what makes the split {name}; change it in the study file")
    model = shared_settings(study, overrides).model
    if (model.p, model.video_steps, model.future) != (None, None, "noise"):
        raise UserError(f"{study.config} sets model.p, video_steps or future, and so would blur the paradigms")
    plan = StudyPlan(study=study, rows=tuple(_rows(study, model.action_steps)), overrides=tuple(overrides))
    if (count := len(plan.runs())) > MAX_RUNS:
        raise UserError(f"this study has {count:,} runs, and the limit is {MAX_RUNS:,}; split it")
    return plan


def _rows(study: Study, action_steps: int) -> Iterator[Row]:
    for name in study.paradigms:
        yield Row(table="paradigms", label=name, model=name, settings={"model.paradigm": name})
    if not (ablations := study.ablations):
        return
    explicit, simple = {"model.paradigm": "explicit"}, {"model.paradigm": "simple"}
    for steps in ablations.video_steps:
        if steps > action_steps:
            raise UserError(f"ablations.video_steps has {steps}, but a chunk has {action_steps} steps")
        other = None if steps == action_steps else steps
        yield Row(table="video_steps", label=str(steps), model="explicit", settings=explicit, video_steps=other)
    for p in ablations.p:
        is_own = p == Settings().model.row.p
        model, settings = ("simple", simple) if is_own else (f"simple-p{p:g}", simple | {"model.p": p})
        yield Row(table="p", label=f"{p:g}", model=model, settings=settings)
    if ablations.future:
        yield Row(table="future", label="noise", model="simple", settings=simple)
    for future in ablations.future:
        yield Row(table="future", label=future, model=f"simple-{future}", settings=simple | {"model.future": future})


def read_plan(out: str) -> StudyPlan | None:
    url = storage.join(out, PLAN)
    if not storage.exists(url):
        return None
    plan = validate(StudyPlan, storage.read_manifest(url, "study", VERSION), url)
    if storage.read_json(url)["format_version"] == 1:
        # Version 1 gave the name `paper` to the protocol that is now `paper-like`.
        tests = [plan.study.eval, *(test for column in plan.study.columns.values() for test in column.values())]
        for options in tests:
            if options.get("protocol") == "paper":
                options["protocol"] = "paper-like"
    return plan


def write_plan(out: str, plan: StudyPlan) -> None:
    storage.write_manifest(storage.join(out, PLAN), "study", VERSION, plan.model_dump(mode="json"))
