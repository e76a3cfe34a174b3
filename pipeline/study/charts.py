"""The report's charts, as SVG."""

import io
from collections.abc import Mapping

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wamkit.pipeline.study.scores import Score

# Okabe and Ito's, which stay apart under colour blindness.
COLOURS = {"latent": "#E69F00", "explicit": "#0072B2", "simple": "#009E73"}
Scores = Mapping[str, Mapping[str, Score | None]]  # by row, then column


def success_chart(scores: Scores, paper: Mapping[str, Mapping[str, float]]) -> bytes:
    columns = list(next(iter(scores.values())))
    figure = Figure((max(6, 1.6 * len(columns)), 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(scores)
    for number, (name, row) in enumerate(scores.items()):
        for place, (column, score) in enumerate(row.items()):
            x = place - 0.4 + (number + 0.5) * width
            if score:
                axes.bar(x, 100 * score.rate, 0.9 * width, color=COLOURS[name], label=name)
                axes.vlines(x, *_ends(score), color="#222", label="95% interval")
            if score and len(seeds := [100 * rate for rate in score.by_seed.values()]) > 1:
                dots = [x + width / 4] * len(seeds)
                axes.plot(dots, seeds, "o", ms=3.5, mfc="white", color="#222", clip_on=False, label="a seed")
            if column in paper.get(name, {}):
                axes.plot(x - width / 4, paper[name][column], "x", color="#B00", label="the paper")
    axes.set_xticks(range(len(columns)), columns)
    axes.set_xlim(-0.5, len(columns) - 0.5)
    return _finish(figure, [axes])


def latency_chart(paradigms: Scores, video_steps: Scores, ms: Mapping[str, float]) -> bytes:
    """A panel for each column. `ms` is by the rows' names."""
    columns = list(next(iter(paradigms.values())))
    across = min(3, len(columns))
    figure = Figure((max(6, 3 * across), 0.6 + 2.3 * -(-len(columns) // across)), layout="constrained")
    panels = [figure.add_subplot(-(-len(columns) // across), across, place + 1) for place in range(len(columns))]
    for axes, column in zip(panels, columns, strict=True):
        line = [
            (ms[name], 100 * s.rate, name) for name, row in video_steps.items() if name in ms and (s := row.get(column))
        ]
        if line:
            times, rates, _ = zip(*line, strict=True)
            axes.plot(times, rates, ".:", color=COLOURS["explicit"], label="explicit by video steps, one seed")
        for x, y, name in line:
            axes.annotate(name, (x, y), (0, 4), textcoords="offset points", ha="center", size=7)
        for name, row in paradigms.items():
            if name in ms and (score := row[column]):
                axes.plot(ms[name], 100 * score.rate, "o", color=COLOURS[name], clip_on=False, label=name)
                axes.vlines(ms[name], *_ends(score), color=COLOURS[name])
        axes.set(title=column, xlabel="ms a chunk", xlim=(0, 1.1 * max(ms.values())))
    return _finish(figure, panels)


def _ends(score: Score) -> tuple[float, float]:
    return 100 * score.interval[0], 100 * score.interval[1]


def _finish(figure: Figure, panels: list[Axes]) -> bytes:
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
    # The same scores give the same bytes.
    with matplotlib.rc_context({"svg.hashsalt": "wamkit", "svg.fonttype": "none"}):
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
