"""A study's folder. It keeps runs of other settings or data from sharing a table, and knows what is left to do."""

from collections.abc import Iterator, Sequence
from typing import Any

from wamkit.checkpoints import store
from wamkit.checkpoints.folder import CONFIG, read_model
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EXECUTION_OPTIONS
from wamkit.configs.load import dotted, validate
from wamkit.configs.settings import Settings
from wamkit.configs.study import StudyEval
from wamkit.configs.system import storage
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.evaluation.results import read_results
from wamkit.pipeline.study.plan import PLAN, Cell, StudyPlan, plan_study, read_plan, shapes_result, write_plan
from wamkit.pipeline.training.resume import changed_settings, with_defaults


class StudyFolder:
    def __init__(self, url: str, plan: StudyPlan) -> None:
        self.url, self.plan, self.runs = url, plan, plan.runs()
        self._results: dict[Cell, dict[str, Any] | None] = {}

    def at(self, *parts: str) -> str:
        return storage.join(self.url, *parts)

    def model(self, run: str) -> str:
        return self.at(run, "model")

    def settings(self, run: str, shards: str) -> Settings:
        return self.plan.settings(self.runs[run][0], self.url, shards)

    def has_model(self, run: str) -> bool:
        return storage.exists(storage.join(self.model(run), CONFIG))

    def results(self, cell: Cell) -> dict[str, Any] | None:
        """As first read since `forget_results`, because a report asks for each many times."""
        if cell not in self._results:
            self._results[cell] = self._read_results(cell)
        return self._results[cell]

    def forget_results(self) -> None:
        self._results.clear()

    def _read_results(self, cell: Cell) -> dict[str, Any] | None:
        found = read_results(self.at(cell.folder))
        model = read_model(self.model(cell.run)) if found and self.has_model(cell.run) else None
        if found and model and found["weights_hash"] != model.config.weights_hash:
            raise UserError(
                f"{self.at(cell.folder)} scores other weights than its run now has; "
                "restore that model, or move that folder out of the study"
            )
        return found

    def scored(self) -> Iterator[tuple[Cell, dict[str, Any]]]:
        return ((cell, found) for cells in self.runs.values() for cell in cells if (found := self.results(cell)))

    def unscored(self, run: str) -> list[Cell]:
        return [cell for cell in self.runs[run] if not (found := self.results(cell)) or found["crashed"]]

    def is_untrained(self, run: str) -> bool:
        """A model that has all its scores may be deleted."""
        return not self.has_model(run) and bool(self.unscored(run))

    def started(self) -> list[str]:
        return [
            run
            for run in self.runs
            if store.committed_steps(self.at(run)) or self.has_model(run) or storage.exists(self.at(run, "eval"))
        ]

    def check_settings(self, shards: str) -> None:
        earlier = read_plan(self.url)
        if not earlier and storage.list_names(self.url):
            raise UserError(f"{self.url} holds other files; give a new or empty --out")
        if earlier and earlier.study.record != self.plan.study.record and storage.exists(self.at("demos")):
            raise UserError(f"{self.url} has demos of another `record`; restore that, or give a new --out")
        as_begun = f"name {self.at(PLAN)} as the study, to go on as it began"
        for cell, found in self.scored():
            rules = validate(StudyEval, self.plan.options(cell)).rules
            if changed := [key for key, value in rules.items() if found.get(key, value) != value]:
                was = f"{self.at(cell.folder)} was played with {changed[0]} {found[changed[0]]}"
                raise UserError(f"{was}; restore that, give the column a new name, or {as_begun}")
        settings = {run: self.settings(run, shards) for run in self.runs}
        for run in self.started():
            changes = changed_settings(store.read_run(self.at(run)).settings, settings[run].model_dump(mode="json"))
            if refused := [line for key, line in changes.items() if shapes_result(key)]:
                head = f"{self.at(run)} began with other settings; restore them, give a new --out, or {as_begun}:"
                raise UserError("\n".join([head, *refused]))

    def check_data(self, shards: str) -> None:
        """That every split can be made, and is what its runs began on."""
        started, fingerprints = self.started(), {}
        for run in self.runs:
            settings = self.settings(run, shards)
            began = store.read_run(self.at(run)).data_fingerprint if run in started else None
            if (split := (self.runs[run][0].split, settings.run.seed, began)) not in fingerprints:
                fingerprints[split] = TrainingData(settings.data, settings.run.seed, fingerprint=began).fingerprint
            if began not in (None, fingerprints[split]):
                raise UserError(f"{self.at(run)} began on other data than {shards} now holds; give a new --out")

    def commit(self) -> None:
        """Stores the plan. Totals of other options go, to be made again from their episodes, which stay."""
        earlier = read_plan(self.url)
        if earlier == self.plan:
            return
        before = (
            {cell: _scored(earlier, cell) for cells in earlier.runs().values() for cell in cells} if earlier else {}
        )
        for cell in (cell for cells in self.runs.values() for cell in cells):
            if before.get(cell) != _scored(self.plan, cell):
                storage.remove(self.at(cell.folder, "results.json"))
        self.forget_results()
        write_plan(self.url, self.plan)


def plan_as_begun(url: str, overrides: Sequence[str]) -> StudyPlan:
    """The study that is stored at `url`, with the settings of its runs wherever its preset has changed since."""
    if not (stored := read_plan(url)):
        raise UserError(f"{url} holds no study")
    folder = StudyFolder(url, stored)
    kept: dict[str, Any] = {}
    for run in folder.started():
        began = store.read_run(folder.at(run)).settings
        then = dotted(with_defaults(began))
        changes = changed_settings(began, folder.settings(run, "shards").model_dump(mode="json"))
        kept |= {key: then[key] for key in changes if shapes_result(key)}
    study = stored.study
    if kept:  # The published figures are those of the preset.
        study = study.model_copy(update={"settings": dotted(study.settings) | kept, "paper": {}})
    return plan_study(study, [*stored.overrides, *(word for word in overrides if word not in stored.overrides)])


def _scored(plan: StudyPlan, cell: Cell) -> dict[str, Any]:
    return {key: value for key, value in plan.options(cell).items() if key not in EXECUTION_OPTIONS}
