"""Reads the results of RoboTwin's own script: eval_result/TASK/POLICY/CONFIG/CKPT_SETTING/TIME/_result.txt."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from wamkit.configs.errors import UserError, format_list
from wamkit.configs.evaluation import EvalSettings
from wamkit.pipeline.evaluation.results import name_options, score

TRIALS = 100  # RoboTwin's script plays this many episodes, and records only their success rate.
TASKS = 50


def read_results(folder: str, model_id: str, settings: EvalSettings, acting_options: dict[str, Any]) -> dict[str, Any]:
    """Gathers one model's results from RoboTwin's files.

    Args:
        folder: RoboTwin's `eval_result` folder.
        model_id: The model's id, under which RoboTwin filed its results.
        settings: The tasks, groups, trials and protocol to read. A group is one of RoboTwin's task configs.
        acting_options: The options that the policy was loaded with, which the title names.

    Returns:
        The content of a `results.json`, without the episodes' outcomes, which RoboTwin does not record.

    Raises:
        UserError: A result is missing, repeated or malformed, or the results do not follow the protocol.
    """
    trials = settings.trials or TRIALS
    asked_tasks = () if "all" in settings.tasks else settings.tasks
    asked_groups = () if "all" in settings.groups else settings.groups
    files = _find_files(folder, model_id, settings.protocol == "paper", asked_tasks, asked_groups)
    by_task: dict[str, list[int]] = defaultdict(list)
    by_group: dict[str, list[int]] = defaultdict(list)
    instruction_types = set()
    for (task, group), file in files.items():
        successes, instruction_type = _read_file(file, trials)
        by_task[task].append(successes)
        by_group[group].append(successes)
        instruction_types.add(instruction_type)

    wanted = product(asked_tasks or by_task, asked_groups or by_group)
    if missing := [f"{task} in {group}" for task, group in wanted if (task, group) not in files]:
        raise UserError(f"there is no result for {format_list(missing)}; RoboTwin may have crashed, so run it again")
    instructions = " and ".join(sorted(instruction_types))
    has_all_tasks = len(by_task) >= (len(asked_tasks) or TASKS)
    if settings.follows_paper and not (instructions == "unseen" and has_all_tasks):
        raise UserError(
            f"the paper plays all {TASKS} tasks with unseen instructions, "
            f"and {folder} has {len(by_task)} with {instructions} ones"
        )

    def tally(counts: list[int]) -> dict[str, Any]:
        return score(sum(counts), trials * len(counts))

    notes = [f"{len(by_task)} tasks", ", ".join(by_group), f"{instructions} instructions"]
    if settings.follows_paper:
        notes.append(f"protocol {settings.protocol}")
    return {
        "benchmark": "robotwin",
        "title": f"robotwin ({'; '.join(notes + name_options(acting_options))})",
        "protocol": settings.protocol,
        **tally([count for counts in by_task.values() for count in counts]),
        "groups": {name: tally(counts) for name, counts in by_group.items()},
        "tasks": {name: tally(counts) for name, counts in by_task.items()},
    }


def _find_files(
    folder: str, model_id: str, is_paper: bool, tasks: Sequence[str], groups: Sequence[str]
) -> dict[tuple[str, str], Path]:
    """Returns the model's result files by task and group. An empty `tasks` or `groups` means all of them."""
    # RoboTwin records no seed, so under the paper's protocol wamkit_policy.py asks for a name of its own.
    filed_as = f"{model_id}-paper" if is_paper else model_id
    files: dict[tuple[str, str], Path] = {}
    for file in sorted(Path(folder).glob("*/wamkit_policy/*/*/*/_result*.txt")):
        task, _, group, name, *_ = file.relative_to(folder).parts
        if name != filed_as or (tasks and task not in tasks) or (groups and group not in groups):
            continue
        if (task, group) in files:
            raise UserError(f"{files[task, group]} and {file} are two results of one task; move one away")
        files[task, group] = file
    if files:
        return files
    absent = f"{folder} has no TASK/wamkit_policy/CONFIG/{filed_as}/TIME/_result.txt"
    if is_paper:
        raise UserError(
            f"{absent}. The paper plays all {TASKS} tasks with unseen instructions, and with the seeds that "
            "`protocol: paper` gives wamkit_policy.py; read results of other seeds with --protocol paper-like"
        )
    raise UserError(f"{absent}; give eval_result, and --protocol paper for what was played with it")


def _read_file(file: Path, trials: int) -> tuple[int, str]:
    """Returns the number of successes and the instruction type in `file`."""
    match = re.search(r"Instruction Type: (\w+)\s+(0\.\d+|1\.0)\s*$", file.read_text(errors="replace"))
    if not match:
        raise UserError(f"{file} does not end with an instruction type and a success rate; run that task again")
    successes = float(match[2]) * trials
    if abs(successes - round(successes)) > 1e-6:
        raise UserError(f"{file} has the rate {match[2]}, which {trials} episodes cannot give; set --trials")
    return round(successes), match[1]
