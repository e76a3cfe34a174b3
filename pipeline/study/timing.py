"""Times a chunk of each of a study's models. Evaluations cannot do that, since they batch and share their cores."""

import gc
from functools import partial
from typing import Any

from wamkit.configs.system import storage
from wamkit.pipeline.bench.measure import measure
from wamkit.pipeline.inference.observation import blank_observation
from wamkit.pipeline.inference.policy import Policy
from wamkit.pipeline.study.folder import StudyFolder
from wamkit.pipeline.study.plan import Row, StudyPlan

VERSION = 1
REPEATS = 30


def timed_rows(plan: StudyPlan) -> list[Row]:
    """Returns the rows that are timed. The other ablations act with the same arithmetic as `simple`."""
    return [row for row in plan.rows if row.table in ("paradigms", "video_steps")]


def read_timing(folder: StudyFolder) -> dict[str, Any]:
    """Returns the stored timing: the `device`, and under `ms` the milliseconds by each row's `policy_name`."""
    url = folder.at("timing.json")
    return storage.read_manifest(url, "timing", VERSION) if storage.exists(url) else {"device": None, "ms": {}}


def time_models(folder: StudyFolder) -> None:
    """Times the exported models, unless all have a time. All are timed anew, so that the times are of one device."""
    plan = folder.plan
    models = {}
    for row in timed_rows(plan):
        runs = [cell.run for cell in plan.row_cells(row)]
        if run := next(filter(folder.has_model, runs), None):
            models[row.policy_name] = folder.model(run), row.video_steps
    if models.keys() <= read_timing(folder)["ms"].keys():
        return
    times = {}
    for name, (model, video_steps) in models.items():
        figures = _time(Policy.from_pretrained(model, video_steps=video_steps, **plan.loading()))
        times[name] = figures["ms"]["median"]
        gc.collect()  # A GPU may not hold two models.
    storage.write_manifest(folder.at("timing.json"), "timing", VERSION, {"device": figures["device"], "ms": times})


def _time(policy: Policy) -> dict[str, Any]:
    return measure(partial(policy.act, *blank_observation(policy.spec, "open the drawer")), policy.device, REPEATS)
