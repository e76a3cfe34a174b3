"""A study's folder. It keeps runs of other settings or data from sharing a table, and knows what is left to do."""

from collections.abc import Iterator
from typing import Any

from wamkit.checkpoints import store
from wamkit.checkpoints.folder import CONFIG
from wamkit.configs import storage
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import HOW_IT_RUNS
from wamkit.configs.settings import Settings
from wamkit.pipeline.data import Dataset
from wamkit.pipeline.evaluation.results import read_results
from wamkit.pipeline.study.plan import Cell, Plan, read_plan, write_plan
from wamkit.pipeline.training.resume import changed_settings, defines_run

# A single run may go on under another rate or length. In a study, that would make its cells unlike.
LAYOUT = ("train.micro_batch", "train.max_micro_batch", "train.activation_checkpointing", "train.compile")


class StudyFolder:
    def __init__(self, url: str, plan: Plan) -> None:
        self.url, self.plan, self.runs = url, plan, plan.runs()

    def at(self, *parts: str) -> str:
        return storage.join(self.url, *parts)

    def model(self, run: str) -> str:
        return self.at(run, "model")

    def has_model(self, run: str) -> bool:
        return storage.exists(storage.join(self.model(run), CONFIG))

    def results(self, cell: Cell) -> dict[str, Any] | None:
        return read_results(self.at(cell.folder))

    def unscored(self, run: str) -> list[Cell]:
        return [cell for cell in self.runs[run] if not (found := self.results(cell)) or found["crashed"]]

    def started(self) -> list[str]:
        return [run for run in self.runs if store.committed_steps(self.at(run)) or self.has_model(run)]

    def check_settings(self, shards: str) -> None:
        earlier = read_plan(self.url)
        if not earlier and storage.list_names(self.url):
            raise UserError(f"{self.url} holds other files; give a new or empty --out")
        if earlier and earlier.study.record != self.plan.study.record and storage.exists(self.at("demos")):
            raise UserError(f"{self.url} has demos of another `record`; restore that, or give a new --out")
        settings = dict(self._settings(shards))
        for run in self.started():
            changes = changed_settings(store.read_run(self.at(run)).settings, settings[run].model_dump(mode="json"))
            if refused := [line for key, line in changes.items() if _shapes_result(key)]:
                head = f"{self.at(run)} began with other settings; restore them, or give a new --out:"
                raise UserError("\n".join([head, *refused]))

    def check_data(self, shards: str) -> None:
        """That every split can be made, and is what its runs began on."""
        started, fingerprints = self.started(), {}
        for run, settings in self._settings(shards):
            if (split := (self.runs[run][0].split, settings.run.seed)) not in fingerprints:
                fingerprints[split] = Dataset(settings.data, settings.run.seed).fingerprint
            if run in started and store.read_run(self.at(run)).data_fingerprint != fingerprints[split]:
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
        write_plan(self.url, self.plan)

    def _settings(self, shards: str) -> Iterator[tuple[str, Settings]]:
        return ((run, self.plan.settings(cells[0], self.url, shards)) for run, cells in self.runs.items())


def _shapes_result(key: str) -> bool:
    return defines_run(key) or (key.startswith("train.") and key not in LAYOUT)


def _scored(plan: Plan, cell: Cell) -> dict[str, Any]:
    return {key: value for key, value in plan.options(cell).items() if key not in HOW_IT_RUNS}
