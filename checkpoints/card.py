"""The model card: a README with the Hub's metadata, and a plot of the loss."""

import html
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from wamkit.checkpoints.folder import CARD, PLOT, ModelConfig
from wamkit.configs.errors import UserError
from wamkit.configs.spec import Inputs, ModelSpec

# A folder knows neither where it is nor its name on the Hub. `wam publish` puts the name here.
THIS_FOLDER = re.compile(rb'from_pretrained\("\."(.*)\)  # in this folder')
LICENCE = "apache-2.0"  # Wan2.2's
PLOT_POINTS = 400
PARADIGMS = {
    "simple": "Its actions read a future that is left as noise, so a chunk takes one video pass (Simple-WAM).",
    "explicit": "It denoises the future while it denoises the actions (FastWAM-Joint).",
    "latent": "Its actions read the current frame alone (Fast-WAM).",
}


def card_files(config: ModelConfig, metrics: Sequence[dict[str, Any]] = ()) -> dict[str, bytes]:
    """Returns the card's files by name. The lines of a run's `metrics` give it a plot of the loss."""
    steps = [row for row in metrics if row.get("loss") is not None]
    usage = _usage(config.spec) if config.spec.inputs.action_dim else _base_usage()
    sections = [_header(config), usage, _inputs_and_outputs(config.spec), _training(config)]
    plots = {}
    if steps:
        sections.append(f"![The losses by step]({PLOT})")
        plots[PLOT] = _plot(steps)
    return {CARD: ("\n\n".join(sections) + "\n").encode(), **plots}


def card_for_hub(card: bytes, repo: str, revision: str | None, config: ModelConfig, results: dict[str, Any]) -> bytes:
    """Returns the card to publish.

    Args:
        card: The folder's card, with any edits that its owner made.
        repo: The Hub name, which goes into the card's code example.
        revision: The tag or branch for that example.
        config: The model's config, against which the results are checked.
        results: The content of evaluations' results files, by URL. Each becomes a row of a table.
    """
    name = ", ".join(json.dumps(word) for word in (repo, revision) if word)
    card = THIS_FOLDER.sub(lambda match: b"from_pretrained(%b%b)" % (name.encode(), match[1]), card)
    if not results:
        return card
    rows = [_result_row(url, result, config) for url, result in results.items()]
    return card + f"\n## Evaluation\n\n{_table(['Benchmark', 'Success', 'Episodes'], rows)}\n".encode()


def _result_row(url: str, result: Any, config: ModelConfig) -> tuple[str, str, int]:
    match result:
        case {"weights_hash": str(other)} if not config.has_weights(other):
            raise UserError(f"{url} is an evaluation of other weights")
        case {"robot": str(other)} if config.origin.robot not in (None, other):
            raise UserError(f"{url} is an evaluation of the robot {other}, and this model is of {config.origin.robot}")
        case {"success_rate": float(rate) | int(rate), "episodes": int(episodes)} if 0 <= rate <= 1:
            title = result.get("title") or result.get("benchmark", "unnamed")
            robot = f" ({result['robot']})" if config.spec.robots and "robot" in result else ""
            return f"{title}{robot}", f"{rate:.1%}", episodes
    raise UserError(f"{url} needs success_rate, from 0 to 1, and the number of episodes")


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_escape, line)) + " |" for line in lines)


def _escape(value: object) -> str:
    """Returns `value` as text that Markdown shows as it is, since it may hold a user's words."""
    return re.sub(r"([\\`*\[\]|])", r"\\\1", html.escape(" ".join(str(value).split()), quote=False))


def _header(config: ModelConfig) -> str:
    base = f"base_model: {config.origin.base_model}\n" if config.origin.base_model else ""
    paradigm = config.spec.architecture.paradigm
    size = f"{config.parameters:,} parameters in {config.precision}"
    summary = f"A robot policy of {size}, of the `{paradigm}` paradigm.\n{PARADIGMS[paradigm]}"
    if teacher := config.origin.teacher:
        name = f"`{teacher.hub_name}`, a model" if teacher.hub_name else "a model"
        summary += (
            f"\nIt was distilled to one action step from {name} that takes {teacher.action_steps}. That teacher has "
            f"the id `{teacher.model_id}`, and the weights hash `{teacher.weights_hash}`."
        )
    if config.spec.robots:
        summary += f"\nIt was trained on {len(config.spec.robots)} robots, and acts as one of them at a time."
    if not config.spec.inputs.action_dim:
        summary = f"A video expert of {size}. It was trained on video alone, and gives no actions."
    return f"""---
library_name: wamkit
pipeline_tag: robotics
license: {LICENCE}
{base}tags:
- robotics
- world-action-model
---

# World action model

{summary}"""


def _base_usage() -> str:
    return """## Use

Train a policy from it on your own demos, with this model's folder or Hub name as `MODEL`:

```sh
wam run DEMOS --config simple-wam model.init=MODEL run.dir=runs/policy
```"""


def _usage(spec: ModelSpec) -> str:
    inputs = spec.of_robot(0).inputs
    robot = f", robot={json.dumps(spec.robots[0].name, ensure_ascii=False)}" if spec.robots else ""
    images = ""
    for tile in inputs.tiles:
        camera = json.dumps(tile.camera, ensure_ascii=False)
        images += f"        {camera}: np.zeros(({tile.height}, {tile.width}, 3), np.uint8),\n"
    state = f"    state=np.zeros({inputs.state_dim}),\n" if inputs.state_dim else ""
    return f"""## Use

```python
import numpy as np
from wamkit import Policy

policy = Policy.from_pretrained("."{robot})  # in this folder
actions = policy.act(
    images={{
{images}    }},
{state}    instruction="pick up the cup",
    seed=0,
)
print(actions.shape)
```

`wam serve` offers it to openpi's robot clients. Check it with `wam replay` before a robot moves."""


def _inputs_and_outputs(spec: ModelSpec) -> str:
    architecture = spec.architecture
    shifts = f"{architecture.video_shift:g} (video) and {architecture.action_shift:g} (actions)"
    rows = [] if spec.robots else _robot_rows(spec.inputs)
    rows.append(("Encoders", spec.inputs.encoders.name))
    steps = "1 step" if architecture.action_steps == 1 else f"{architecture.action_steps} steps"
    rows.append(("Sampling", f"{steps}; shifts {shifts}"))
    if architecture.max_delay:
        rows.append(("Real-time chunking", f"delays of up to {architecture.max_delay} actions"))
    sections = ["## Inputs and outputs", _table(["Name", "Form"], rows)]
    for robot in spec.robots:
        sections += [f"### Robot {_escape(robot.name)}", _table(["Name", "Form"], _robot_rows(robot.inputs))]
    return "\n\n".join(sections)


def _robot_rows(inputs: Inputs) -> list[tuple[str, str]]:
    units = "in the robot's own units"
    actions = f"{inputs.horizon} steps at {inputs.fps:g} Hz, each of {inputs.action_dim} values {units}"
    rows = [(tile.camera, f"RGB, uint8, of any size; resized to {tile.height}×{tile.width}") for tile in inputs.tiles]
    rows.append(("State", f"{inputs.state_dim} values, {units}" if inputs.state_dim else "none"))
    rows.append(("Prompt", inputs.prompt))
    rows.append(("Actions", actions if inputs.action_dim else "none"))
    rows.append(("Imagined video", f"{inputs.video_frames} frames at a stride of {inputs.frame_stride}"))
    if inputs.action_names:
        rows.append(("Action values", ", ".join(inputs.action_names)))
    if inputs.state_names:
        rows.append(("State values", ", ".join(inputs.state_names)))
    return rows


def _training(config: ModelConfig) -> str:
    origin = config.origin
    if origin.kind == "import":
        return "## Training\n\nImported from a checkpoint in Fast-WAM's format, which records neither recipe nor data."
    rows = [("Step of these weights", origin.step), *origin.recipe.items()]
    rows += [(f"Held out: {name}", f"{value:.4g}") for name, value in origin.metrics.items()]
    data = "\n".join(f"    {line}" for line in (origin.data or "").splitlines())
    return f"## Training\n\nThe data:\n\n{data}\n\n" + _table(["Recipe", "Value"], rows)


def _plot(steps: Sequence[dict[str, Any]]) -> bytes:
    from matplotlib.figure import Figure

    curves = {"video": "loss_video", "actions": "loss_action"}
    # A run on video alone has no loss of actions, and another objective may log other losses.
    if not all(steps[0].get(key) is not None for key in curves.values()):
        curves = {"total": "loss"}
    values = np.array([[row[key] for key in ("step", *curves.values())] for row in steps], float)
    means = np.array([part.mean(0) for part in np.array_split(values, min(len(values), PLOT_POINTS))])
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(means[:, 0], means[:, 1:], label=list(curves), marker="." if len(means) < 50 else "")
    axes.set(xlabel="step", ylabel="training loss", yscale="log")
    axes.legend()
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()
