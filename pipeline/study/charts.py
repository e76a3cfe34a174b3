"""The report's charts, as SVG."""

import io
import math
from collections.abc import Mapping

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wamkit.pipeline.study.scores import Score

# These are Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = {"latent": "#E69F00", "explicit": "#0072B2", "simple": "#009E73"}
Scores = Mapping[str, Mapping[str, Score | None]]  # The keys are a row's label and then a column.


def success_chart(scores: Scores, paper: Mapping[str, Mapping[str, float]]) -> bytes:
    """Returns a bar chart of `scores`, with a cross for each percentage that `paper` has for a row and column."""
    columns = list(next(iter(scores.values())))
    figure = Figure((max(6, 1.6 * len(columns)), 3.4), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / len(scores)
    for number, (name, row) in enumerate(scores.items()):
        for place, (column, score) in enumerate(row.items()):
            x = place - 0.4 + (number + 0.5) * width
            if score:
                _draw_bar(axes, x, width, name, score)
            if column in paper.get(name, {}):
                axes.plot(x - width / 4, paper[name][column], "x", color="#B00", label="the paper")
    axes.set_xticks(range(len(columns)), columns)
    axes.set_xlim(-0.5, len(columns) - 0.5)
    return _to_svg(figure, [axes])


def latency_chart(paradigms: Scores, video_steps: Scores, ms: Mapping[str, float]) -> bytes:
    """Returns a chart of success against latency, with a panel for each column.

    Args:
        paradigms: The scores of the main table.
        video_steps: The scores of the explicit model by its number of video passes. It may be empty.
        ms: The milliseconds for a chunk, by the label of a row in either table.
    """
    columns = list(next(iter(paradigms.values())))
    across = min(3, len(columns))
    down = math.ceil(len(columns) / across)
    figure = Figure((max(6, 3 * across), 0.6 + 2.3 * down), layout="constrained")
    panels = [figure.add_subplot(down, across, place + 1) for place in range(len(columns))]
    for axes, column in zip(panels, columns, strict=True):
        by_steps = _timed_scores(video_steps, column, ms)
        points = {label: (ms[label], 100 * score.rate) for label, score in by_steps.items()}
        if points:
            times, rates = zip(*points.values(), strict=True)
            axes.plot(times, rates, ".:", color=COLOURS["explicit"], label="explicit by video steps, one seed")
        for label, point in points.items():
            axes.annotate(label, point, (0, 4), textcoords="offset points", ha="center", size=7)
        for name, score in _timed_scores(paradigms, column, ms).items():
            axes.plot(ms[name], 100 * score.rate, "o", color=COLOURS[name], clip_on=False, label=name)
            axes.vlines(ms[name], *_interval_in_percent(score), color=COLOURS[name])
        axes.set(title=column, xlabel="ms a chunk", xlim=(0, 1.1 * max(ms.values())))
    return _to_svg(figure, panels)


def _timed_scores(scores: Scores, column: str, ms: Mapping[str, float]) -> dict[str, Score]:
    """Returns the scores in `column` of the rows that have both a score and a time."""
    in_column = {label: row.get(column) for label, row in scores.items()}
    return {label: score for label, score in in_column.items() if score and label in ms}


def _draw_bar(axes: Axes, x: float, width: float, paradigm: str, score: Score) -> None:
    axes.bar(x, 100 * score.rate, 0.9 * width, color=COLOURS[paradigm], label=paradigm)
    axes.vlines(x, *_interval_in_percent(score), color="#222", label="95% interval")
    seed_rates = [100 * rate for rate in score.by_seed.values()]
    if len(seed_rates) > 1:
        dots = [x + width / 4] * len(seed_rates)
        axes.plot(dots, seed_rates, "o", ms=3.5, mfc="white", color="#222", clip_on=False, label="a seed")


def _interval_in_percent(score: Score) -> tuple[float, float]:
    return 100 * score.interval[0], 100 * score.interval[1]


def _to_svg(figure: Figure, panels: list[Axes]) -> bytes:
    entries: dict[str, Artist] = {}
    for axes in panels:
        axes.set(ylim=(0, 100), ylabel="success, %", axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#E4E4E4")
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    labels = sorted(entries, key=lambda label: [*COLOURS, label].index(label))
    if labels:
        handles = [entries[label] for label in labels]
        figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), frameon=False)
    file = io.BytesIO()
    # With a fixed salt and no date, the same scores give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "wamkit", "svg.fonttype": "none"}):
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
