"""A study's folder. It keeps runs of other settings or data from sharing a table, and knows what is left to do."""

from collections.abc import Iterator, Sequence
from typing import Any

from wamkit.checkpoints import store
from wamkit.checkpoints.folder import CONFIG, read_model
from wamkit.configs.errors import UserError
from wamkit.configs.evaluation import EXECUTION_OPTIONS
from wamkit.configs.keys import dotted
from wamkit.configs.load import validate
from wamkit.configs.settings import Settings
from wamkit.configs.study import StudyEval
from wamkit.configs.system import storage
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.evaluation.results import read_results
from wamkit.pipeline.study.plan import PLAN, Cell, StudyPlan, plan_study, read_plan, shapes_result, write_plan
from wamkit.pipeline.study.video_stage import VIDEO_MODEL, VIDEO_STAGE
from wamkit.pipeline.training.resume import changed_settings, with_defaults


class StudyFolder:
    """The study `plan` in the folder at `url`. A run is named by its relative folder.

    Attributes:
        runs: The evaluations of each run that is scored.
        has_video_stage: Whether those runs start from the run `VIDEO_STAGE`.
        all_runs: The video stage, if there is one, and then the keys of `runs`.
    """

    def __init__(self, url: str, plan: StudyPlan) -> None:
        self.url = url
        self.plan = plan
        self.runs = plan.runs()
        self.has_video_stage = plan.study.video_stage is not None
        self.all_runs = [VIDEO_STAGE, *self.runs] if self.has_video_stage else list(self.runs)
        self._results: dict[Cell, dict[str, Any] | None] = {}

    def at(self, *parts: str) -> str:
        """Returns the URL of a path in the study's folder."""
        return storage.join(self.url, *parts)

    def model(self, run: str) -> str:
        """Returns the URL of the model folder of `run`."""
        return self.at(run, "model")

    def settings(self, run: str, shards: str) -> Settings:
        """Returns the training settings of `run`, on the data at `shards`."""
        if run == VIDEO_STAGE:
            return self.plan.video_settings(self.url, shards)
        settings = self.plan.settings(self.runs[run][0], self.url, shards)
        if self.has_video_stage and store.committed_steps(self.at(run)) and self._began_from_video(run):
            # The study's folder may have moved since, and a run must go on with the `model.init` that it began with.
            return settings.replace({"model.init": store.read_run(self.at(run)).settings["model"]["init"]})
        return settings

    def changes(self, run: str, shards: str) -> dict[str, str]:
        """Returns a line for each setting that shapes the result of `run`, and is no longer what it began with."""
        now = self.settings(run, shards).model_dump(mode="json")
        changes = changed_settings(store.read_run(self.at(run)).settings, now)
        if self.has_video_stage and run != VIDEO_STAGE and self._began_from_video(run):
            changes.pop("model.init", None)
        return {key: line for key, line in changes.items() if shapes_result(key)}

    def _began_from_video(self, run: str) -> bool:
        return str(store.read_run(self.at(run)).settings["model"]["init"]).endswith(f"/{VIDEO_MODEL}")

    def has_model(self, run: str) -> bool:
        """Returns whether `run` has been exported."""
        return storage.exists(storage.join(self.model(run), CONFIG))

    def results(self, cell: Cell) -> dict[str, Any] | None:
        """Returns the results of `cell`, if it has any. They are cached, since a report asks for each many times."""
        if cell not in self._results:
            self._results[cell] = self._read_results(cell)
        return self._results[cell]

    def forget_results(self) -> None:
        """Empties the cache of `results`, after other processes may have written some."""
        self._results.clear()

    def _read_results(self, cell: Cell) -> dict[str, Any] | None:
        results = read_results(self.at(cell.folder))
        if not results or not self.has_model(cell.run):
            return results
        if results["weights_hash"] != read_model(self.model(cell.run)).config.weights_hash:
            raise UserError(
                f"{self.at(cell.folder)} scores other weights than its run now has; "
                "restore that model, or move that folder out of the study"
            )
        return results

    def scored(self) -> Iterator[tuple[Cell, dict[str, Any]]]:
        """Yields each evaluation that has results, with those results."""
        for cell in self.plan.all_cells():
            if results := self.results(cell):
                yield cell, results

    def is_scored(self, cell: Cell) -> bool:
        """Returns whether `cell` has results in which no episode crashed."""
        results = self.results(cell)
        return bool(results and not results["crashed"])

    def unscored(self, run: str) -> list[Cell]:
        """Returns the evaluations of `run` that still have episodes to play."""
        return [cell for cell in self.runs[run] if not self.is_scored(cell)]

    def is_untrained(self, run: str) -> bool:
        """Returns whether `run` still needs a model. One with all its scores does not, so its model may be deleted."""
        return not self.has_model(run) and bool(self.unscored(run))

    def needs_video_model(self) -> bool:
        """Returns whether the video stage has no model, though an untrained run is to start from it."""
        return self.has_video_stage and not self.has_model(VIDEO_STAGE) and any(map(self.is_untrained, self.runs))

    def started(self) -> list[str]:
        """Returns the runs that have a checkpoint, a model or an evaluation, and a video stage that they began from."""
        runs = [run for run in self.runs if self._has_weights(run) or storage.exists(self.at(run, "eval"))]
        if self.has_video_stage and (self._has_weights(VIDEO_STAGE) or self._has_run_from_video()):
            return [VIDEO_STAGE, *runs]
        return runs

    def _has_run_from_video(self) -> bool:
        """This looks at every stored run, since one that the plan has left out may come back into it."""
        runs = ["runs"]
        for _ in ("split", "model", "seed"):
            runs = [f"{run}/{name}" for run in runs for name in storage.list_names(self.at(run))]
        return any(storage.exists(self.at(run, store.RUN)) and self._began_from_video(run) for run in runs)

    def _has_weights(self, run: str) -> bool:
        return bool(store.committed_steps(self.at(run))) or self.has_model(run)

    def check_settings(self, shards: str) -> None:
        """Raises a `UserError` if the folder holds anything that was made with other settings than the plan's."""
        earlier = read_plan(self.url)
        if not earlier and storage.list_names(self.url):
            raise UserError(f"{self.url} holds other files; give a new or empty --out")
        if earlier and earlier.study.record != self.plan.study.record and storage.exists(self.at("demos")):
            raise UserError(f"{self.url} has demos of another `record`; restore that, or give a new --out")
        remedy = f"name {self.at(PLAN)} as the study, to go on as it began"
        for cell, results in self.scored():
            options = validate(StudyEval, self.plan.options(cell))
            if results.get("replan", options.replan) < options.replan and "replan" not in options.model_fields_set:
                options = options.for_horizon(store.read_run(self.at(cell.run)).spec.inputs.horizon)
            for key, value in options.rules.items():
                if results.get(key, value) != value:
                    raise UserError(
                        f"{self.at(cell.folder)} was played with {key} {results[key]}; "
                        f"restore that, give the column a new name, or {remedy}"
                    )
        for run in self.all_runs:
            self.settings(run, shards)  # This refuses an unknown key or an impossible value.
        started = self.started()
        if VIDEO_STAGE in started:
            self._require_video_stage()
        for run in started:
            if changes := self.changes(run, shards):
                heading = f"{self.at(run)} began with other settings; restore them, give a new --out, or {remedy}:"
                raise UserError("\n".join([heading, *changes.values()]))

    def _require_video_stage(self) -> None:
        """Training the stage again might give other weights than earlier runs began from, so it must still be there."""
        is_recorded = storage.exists(self.at(VIDEO_STAGE, store.RUN))
        if not is_recorded or (self.needs_video_model() and not self._has_weights(VIDEO_STAGE)):
            raise UserError(
                f"runs of this study began from {self.at(VIDEO_STAGE)}, which is gone; restore it, or give a new --out"
            )

    def check_data(self, shards: str) -> None:
        """Raises a `UserError` unless every split can be made from `shards`, and is the one that its runs began on."""
        started = self.started()
        fingerprints = {}
        for run in self.all_runs:
            settings = self.settings(run, shards)
            stored = store.read_run(self.at(run)).data_fingerprint if run in started else None
            split = (settings.data.model_dump_json(), settings.run.seed, stored)
            if split not in fingerprints:
                fingerprints[split] = TrainingData(settings.data, settings.run.seed, fingerprint=stored).fingerprint
            if stored not in (None, fingerprints[split]):
                raise UserError(f"{self.at(run)} began on other data than {shards} now holds; give a new --out")

    def commit(self) -> None:
        """Stores the plan. Where an evaluation's options changed, its `results.json` goes, and its episodes stay."""
        earlier = read_plan(self.url)
        if earlier == self.plan:
            return
        earlier_options = _scoring_options(earlier) if earlier else {}
        for cell, options in _scoring_options(self.plan).items():
            if earlier_options.get(cell) != options:
                storage.remove(self.at(cell.folder, "results.json"))
        self.forget_results()
        write_plan(self.url, self.plan)


def plan_as_begun(url: str, overrides: Sequence[str]) -> StudyPlan:
    """Returns the study that is stored at `url`, with further `overrides`.

    Wherever the study's preset has changed since, the plan keeps the settings that its runs began with.
    """
    stored = read_plan(url)
    if not stored:
        raise UserError(f"{url} holds no study")
    folder = StudyFolder(url, stored)
    kept: dict[str, Any] = {}
    for run in folder.started():
        values = dotted(with_defaults(store.read_run(folder.at(run)).settings))
        kept |= {key: values[key] for key in folder.changes(run, "shards")}
    study = stored.study
    if kept:  # The published figures belong to the preset, so they are dropped.
        study = study.model_copy(update={"settings": dotted(study.settings) | kept, "paper": {}})
    new_overrides = [override for override in overrides if override not in stored.overrides]
    return plan_study(study, [*stored.overrides, *new_overrides])


def _scoring_options(plan: StudyPlan) -> dict[Cell, dict[str, Any]]:
    """Returns, for each evaluation, those options that can change its score."""
    return {
        cell: {key: value for key, value in plan.options(cell).items() if key not in EXECUTION_OPTIONS}
        for cell in plan.all_cells()
    }
