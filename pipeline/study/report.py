"""A study's report: one HTML page that needs no other file, and the same figures as JSON."""

import base64
from collections.abc import Callable, Iterator
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from wamkit.configs.keys import dotted, parse_overrides
from wamkit.configs.system import storage
from wamkit.pipeline.evaluation.results import Outcome
from wamkit.pipeline.evaluation.video import video_url
from wamkit.pipeline.study.charts import latency_chart, success_chart
from wamkit.pipeline.study.folder import StudyFolder
from wamkit.pipeline.study.plan import Row, Table
from wamkit.pipeline.study.scores import Difference, Score, difference, score_of
from wamkit.pipeline.study.timing import read_timing, timed_rows

VERSION = 1
TITLES = {
    "paradigms": "Success",
    "video_steps": "Video passes of the explicit model",
    "p": "τ-mixing: p of the simple model",
    "future": "What fills the future slots",
}


class _ReportTable(NamedTuple):
    columns: list[str]
    scores: dict[str, dict[str, Score | None]]
    differences: dict[str, dict[str, Difference | None]]


class _Rollout(NamedTuple):
    model: str
    outcome: Outcome
    data: bytes


def write_report(folder: StudyFolder) -> str:
    """Writes `report.html`, `success.svg` and `scores.json` into `folder`, and returns the main table as text."""
    plan = folder.plan
    timing = read_timing(folder)
    ms = {row.label: timing["ms"][row.policy_name] for row in timed_rows(plan) if row.policy_name in timing["ms"]}
    sections = {table: _build_table(folder, table) for table in dict.fromkeys(row.table for row in plan.rows)}
    main = sections["paradigms"].scores
    by_steps = sections["video_steps"].scores if "video_steps" in sections else {}
    chart = success_chart(main, plan.paper)
    cells = plan.all_cells()
    unfinished = [cell.folder for cell in cells if not folder.is_scored(cell)]
    versions = {item for _, results in folder.scored() for item in results.get("versions", {}).items()}
    overrides = parse_overrides(plan.overrides)
    stage_settings = dotted(plan.study.video_stage or {})

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        study=plan.study,
        paper=plan.paper,
        settings=_shareable(dotted(plan.study.settings) | overrides),
        video_stage=_shareable({key: overrides.get(key, value) for key, value in stage_settings.items()}),
        titles=TITLES,
        sections=sections,
        ms=ms,
        device=timing["device"],
        success_chart=chart,
        latency_chart=latency_chart(main, by_steps, ms) if ms else None,
        rollouts={column: list(_rollouts(folder, column)) for column in plan.study.columns},
        unfinished=unfinished,
        evaluations=len(cells),
        versions=sorted(versions),
    )
    storage.write_bytes(folder.at("report.html"), page.encode())
    storage.write_bytes(folder.at("success.svg"), chart)
    tables = {str(table): _as_json(section) for table, section in sections.items()}
    storage.write_manifest(folder.at("scores.json"), "scores", VERSION, {**tables, "unfinished": unfinished})
    return f"{_as_text(sections['paradigms'])}\nReport: {folder.at('report.html')}"


def _shareable(settings: dict[str, Any]) -> dict[str, Any]:
    """A report gets passed around, so it names no folder, bucket or account."""
    return {key: value for key, value in settings.items() if "/" not in str(value) and not key.startswith("wandb.")}


def _build_table(folder: StudyFolder, table: Table) -> _ReportTable:
    rows = [row for row in folder.plan.rows if row.table == table]
    columns = list(folder.plan.columns(table))
    scores = {row.label: {column: score_of(folder, row, column) for column in columns} for row in rows}
    differences = {}
    for first, second in _pairs_to_compare(rows):
        gaps = {column: difference(scores[first.label][column], scores[second.label][column]) for column in columns}
        differences[f"{first.label} − {second.label}"] = gaps
    return _ReportTable(columns, scores, differences)


def _pairs_to_compare(rows: list[Row]) -> list[tuple[Row, Row]]:
    """Pairs each paradigm with each other one, and each ablation with the model that it changes."""
    if rows[0].table == "paradigms":
        return list(combinations(reversed(rows), 2))
    baselines = [row for row in rows if row.policy_name in ("simple", "explicit")]
    return [(row, baseline) for baseline, row in product(baselines, rows) if row != baseline]


def _rollouts(folder: StudyFolder, column: str) -> Iterator[_Rollout]:
    """Yields the video of the same episode for each paradigm, whether it succeeded or not."""
    for row in folder.plan.rows:
        if row.table != "paradigms":
            continue
        cell = folder.plan.cells(row, column)[0]
        out = folder.at(cell.folder)
        videos = storage.list_names(storage.join(out, "videos"))
        results = folder.results(cell) or {}
        for fields in results.get("outcomes", []):
            outcome = Outcome(**fields)
            if f"{outcome.episode.file_name}.mp4" in videos:
                yield _Rollout(row.label, outcome, storage.read_bytes(video_url(out, outcome.episode)))
                break


def _as_json(table: _ReportTable) -> dict[str, Any]:
    def score_fields(score: Score) -> dict[str, Any]:
        counts = {"successes": score.successes, "episodes": score.episodes, "crashed": score.crashed}
        return {"success_rate": score.rate, "interval": score.interval, **counts, "by_seed": score.by_seed}

    def convert(row: dict[str, Any], to_fields: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {column: to_fields(entry) if entry else None for column, entry in row.items()}

    return {
        "scores": {label: convert(row, score_fields) for label, row in table.scores.items()},
        "differences": {label: convert(row, Difference._asdict) for label, row in table.differences.items()},
    }


def _as_text(table: _ReportTable) -> str:
    """Returns `table` with a line for each of its columns, so that it fits a terminal."""
    lines = [["", *table.scores]]
    for column in table.columns:
        lines.append([column, *(_format_score(row[column]) for row in table.scores.values())])
    width = max(map(len, table.columns))
    return "\n".join(name.ljust(width) + "".join(text.rjust(22) for text in entries) for name, *entries in lines)


def _format_score(score: Score | None) -> str:
    if not score:
        return "not yet"
    low, high = score.interval
    return f"{score.rate:.0%} ({low:.0%} to {high:.0%})"
