"""Reads what RoboTwin's own script leaves: eval_result/TASK/POLICY/CONFIG/CKPT_SETTING/TIME/_result.txt."""

import re
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.evaluation import EvalSettings
from wamkit.pipeline.evaluation.results import score

TRIALS = 100  # Fixed in RoboTwin's script, which records only a rate.
TASKS = 50


def read_results(folder: str, model_id: str, settings: EvalSettings) -> dict[str, Any]:
    """In the form of any results.json, without the episodes' outcomes. A group is a task config."""
    files: dict[tuple[str, str], Path] = {}
    trials = settings.trials or TRIALS
    asked_tasks, asked_groups = (() if "all" in names else names for names in (settings.tasks, settings.groups))
    # RoboTwin records no seed, so under the paper's protocol wamkit_policy.py asks for a name of its own.
    filed_as = f"{model_id}-paper" if settings.protocol == "paper" else model_id
    for file in sorted(Path(folder).glob("*/wamkit_policy/*/*/*/_result*.txt")):
        task, _, config, name, *_ = file.relative_to(folder).parts
        is_asked = name == filed_as and task in (asked_tasks or [task]) and config in (asked_groups or [config])
        if is_asked and (other := files.setdefault((task, config), file)) != file:
            raise UserError(f"{other} and {file} are two results of one task; move one away")
    absent = f"{folder} has no TASK/wamkit_policy/CONFIG/{filed_as}/TIME/_result.txt"
    if not files and settings.protocol == "paper":
        raise UserError(
            f"{absent}. The paper plays all {TASKS} tasks with unseen instructions, and with the seeds that "
            "`protocol: paper` gives wamkit_policy.py; read results of other seeds with --protocol paper-like"
        )
    if not files:
        raise UserError(f"{absent}; give eval_result, and --protocol paper for what was played with it")
    tasks: dict[str, list[int]] = defaultdict(list)
    groups: dict[str, list[int]] = defaultdict(list)
    kinds = set()
    for (task, config), file in files.items():
        successes, kind = _read(file, trials)
        tasks[task].append(successes)
        groups[config].append(successes)
        kinds.add(kind)
    wanted = product(asked_tasks or tasks, asked_groups or groups)
    if missing := [f"{task} in {config}" for task, config in wanted if (task, config) not in files]:
        raise UserError(f"there is no result for {format_list(missing)}; RoboTwin may have crashed, so run it again")
    if settings.follows_paper and (kinds != {"unseen"} or len(tasks) < (len(asked_tasks) or TASKS)):
        found = f"{len(tasks)} with {' and '.join(sorted(kinds))} ones"
        raise UserError(f"the paper plays all {TASKS} tasks with unseen instructions, and {folder} has {found}")

    def tally(counts: list[int]) -> dict[str, Any]:
        return score(sum(counts), trials * len(counts))

    notes = [f"{len(tasks)} tasks", ", ".join(groups), f"{' and '.join(sorted(kinds))} instructions"]
    notes += [f"protocol {settings.protocol}"] if settings.follows_paper else []
    return {
        "benchmark": "robotwin",
        "title": f"robotwin ({'; '.join(notes)})",
        "protocol": settings.protocol,
        **tally([count for counts in tasks.values() for count in counts]),
        "groups": {name: tally(counts) for name, counts in groups.items()},
        "tasks": {name: tally(counts) for name, counts in tasks.items()},
    }


def _read(file: Path, trials: int) -> tuple[int, str]:
    found = re.search(r"Instruction Type: (\w+)\s+(0\.\d+|1\.0)\s*$", file.read_text(errors="replace"))
    if not found:
        raise UserError(f"{file} does not end with an instruction type and a success rate; run that task again")
    successes = float(found[2]) * trials
    if abs(successes - round(successes)) > 1e-6:
        raise UserError(f"{file} has the rate {found[2]}, which {trials} episodes cannot give; set --trials")
    return round(successes), found[1]
