"""A study's report: one HTML page that needs no other file, and the same figures as JSON."""

import base64
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from wamkit.configs.load import dotted, parse_overrides
from wamkit.configs.system import storage
from wamkit.pipeline.evaluation.results import Outcome
from wamkit.pipeline.evaluation.video import video_url
from wamkit.pipeline.study.charts import latency_chart, success_chart
from wamkit.pipeline.study.folder import StudyFolder
from wamkit.pipeline.study.plan import Row, Table
from wamkit.pipeline.study.scores import Difference, Score, difference, score_of
from wamkit.pipeline.study.timing import read_timing

VERSION = 1
TITLES = {
    "paradigms": "Success",
    "video_steps": "Video passes of the explicit model",
    "p": "τ-mixing: p of the simple model",
    "future": "What fills the future slots",
}


class Section(NamedTuple):
    columns: list[str]
    scores: dict[str, dict[str, Score | None]]
    differences: dict[str, dict[str, Difference | None]]


class Film(NamedTuple):
    model: str
    outcome: Outcome
    data: bytes


def write_report(folder: StudyFolder) -> str:
    """Returns the main table as text."""
    plan, timing = folder.plan, read_timing(folder)
    sections = {table: _section(folder, table) for table in dict.fromkeys(row.table for row in plan.rows)}
    timed = [row for row in plan.rows if row.table in ("paradigms", "video_steps") and row.actor in timing["ms"]]
    ms = {row.label: timing["ms"][row.actor] for row in timed}
    main, by_steps = sections["paradigms"].scores, sections["video_steps"].scores if "video_steps" in sections else {}
    chart = success_chart(main, plan.paper)
    results = {cell: folder.results(cell) for cells in folder.runs.values() for cell in cells}
    unfinished = [cell.folder for cell, found in results.items() if not found or found["crashed"]]

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8")).render(
        study=plan.study,
        paper=plan.paper,
        settings=_shown(dotted(plan.study.settings) | parse_overrides(plan.overrides)),
        titles=TITLES,
        sections=sections,
        ms=ms,
        device=timing["device"],
        success_chart=chart,
        latency_chart=latency_chart(main, by_steps, ms) if ms else None,
        films={column: list(_films(folder, column)) for column in plan.study.columns},
        unfinished=unfinished,
        evaluations=len(results),
        versions=sorted({item for found in results.values() if found for item in found.get("versions", {}).items()}),
    )
    storage.write_bytes(folder.at("report.html"), page.encode())
    storage.write_bytes(folder.at("success.svg"), chart)
    tables = {str(table): _figures(section) for table, section in sections.items()}
    storage.write_manifest(folder.at("scores.json"), "scores", VERSION, {**tables, "unfinished": unfinished})
    return f"{_text(sections['paradigms'])}\nReport: {folder.at('report.html')}"


def _shown(settings: dict[str, Any]) -> dict[str, Any]:
    """A report gets passed around, so it names no folder, bucket or account."""
    return {key: value for key, value in settings.items() if "/" not in str(value) and not key.startswith("wandb.")}


def _section(folder: StudyFolder, table: Table) -> Section:
    rows, columns = [row for row in folder.plan.rows if row.table == table], list(folder.plan.columns(table))
    scores = {row.label: {column: score_of(folder, row, column) for column in columns} for row in rows}
    differences = {
        f"{a.label} − {b.label}": {c: difference(scores[a.label][c], scores[b.label][c]) for c in columns}
        for a, b in _pairs(rows)
    }
    return Section(columns, scores, differences)


def _pairs(rows: list[Row]) -> list[tuple[Row, Row]]:
    """Each paradigm against each other; each ablation against the model that it changes."""
    if rows[0].table == "paradigms":
        return list(combinations(reversed(rows), 2))
    return [(row, base) for base in rows if base.actor in ("simple", "explicit") for row in rows if row != base]


def _films(folder: StudyFolder, column: str) -> Iterator[Film]:
    """The same episode for each paradigm, whatever came of it."""
    for row in (row for row in folder.plan.rows if row.table == "paradigms"):
        cell = folder.plan.cells(row, column)[0]
        out = folder.at(cell.folder)
        names = storage.list_names(storage.join(out, "videos"))
        outcomes = (Outcome(**one) for one in (folder.results(cell) or {}).get("outcomes", []))
        if outcome := next((one for one in outcomes if f"{one.episode.file_name}.mp4" in names), None):
            yield Film(row.label, outcome, storage.read_bytes(video_url(out, outcome.episode)))


def _figures(section: Section) -> dict[str, Any]:
    def of_score(score: Score) -> dict[str, Any]:
        counts = {"successes": score.successes, "episodes": score.episodes, "crashed": score.crashed}
        return {"success_rate": score.rate, "interval": score.interval, **counts, "by_seed": score.by_seed}

    return {
        "scores": {name: {c: s and of_score(s) for c, s in row.items()} for name, row in section.scores.items()},
        "differences": {n: {c: d and d._asdict() for c, d in row.items()} for n, row in section.differences.items()},
    }


def _text(section: Section) -> str:
    def entry(score: Score | None) -> str:
        return f"{score.rate:.0%} ({score.interval[0]:.0%} to {score.interval[1]:.0%})" if score else "not yet"

    lines = [
        ["", *section.scores],
        *([c, *(entry(row[c]) for row in section.scores.values())] for c in section.columns),
    ]
    width = max(map(len, section.columns))
    return "\n".join(f"{name:<{width}}" + "".join(f"{text:>22}" for text in rest) for name, *rest in lines)
