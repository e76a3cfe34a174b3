"""How long each of a study's models takes for a chunk. It is timed apart, since evaluations batch and share cores."""

import gc
from functools import partial
from typing import Any

from wamkit.configs.system import storage
from wamkit.pipeline.bench.measure import measure
from wamkit.pipeline.inference.observation import blank_observation
from wamkit.pipeline.inference.policy import Policy
from wamkit.pipeline.study.folder import StudyFolder

VERSION = 1
REPEATS = 30


def read_timing(folder: StudyFolder) -> dict[str, Any]:
    """`device` and `ms` by actor."""
    url = folder.at("timing.json")
    return storage.read_manifest(url, "timing", VERSION) if storage.exists(url) else {"device": None, "ms": {}}


def time_models(folder: StudyFolder) -> None:
    """All in one go, so that the times are of one device."""
    plan, models = folder.plan, {}
    # The other ablations act with the arithmetic of `simple`.
    for row in (row for row in plan.rows if row.table in ("paradigms", "video_steps")):
        runs = [cell.run for column in plan.columns(row.table) for cell in plan.cells(row, column)]
        if run := next(filter(folder.has_model, runs), None):
            models[row.actor] = folder.model(run), row.video_steps
    if models.keys() <= read_timing(folder)["ms"].keys():
        return
    times = {}
    for actor, (model, video_steps) in models.items():
        figures = _time(Policy.from_pretrained(model, video_steps=video_steps, **plan.loading()))
        times[actor] = figures["ms"]["median"]
        gc.collect()  # A GPU may not hold two.
    storage.write_manifest(folder.at("timing.json"), "timing", VERSION, {"device": figures["device"], "ms": times})


def _time(policy: Policy) -> dict[str, Any]:
    return measure(partial(policy.act, *blank_observation(policy.spec, "open the drawer")), policy.device, REPEATS)
