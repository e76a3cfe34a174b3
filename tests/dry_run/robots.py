"""On the stand-in: steps on ROBOTS robots, as the first of eight ranks. Usage: robots.py OUT.json ROBOTS"""

import json
import sys
from pathlib import Path

from compiling import compiled_so_far, graph_breaks
from training import batches_of, count_step, start_engine, without_values

from wamkit.configs.load import load_settings
from wamkit.configs.spec import ModelSpec, RobotSpec
from wamkit.pipeline.runtime.plan import assumed_inputs
from wamkit.pipeline.training.step import take_step

RANKS = 8


def spec_of(settings, robots):
    """The first robot is LIBERO's. The others have 7 to 32 action values, and up to 32 state values or none."""
    specs = []
    for number in range(robots):
        sizes = {"action_dim": 7 + number % 26, "state_dim": (8 + number) % 33}
        own = ModelSpec.unscaled(settings.model.architecture, assumed_inputs(settings).model_copy(update=sizes))
        specs.append(RobotSpec(name=f"robot-{number}", inputs=own.inputs, scaling=own.scaling))
    return ModelSpec.of_robots(settings.model.architecture, specs)


def main(out, robots):
    settings = load_settings("libero")
    with without_values():
        engine = start_engine(settings, spec_of(settings, robots), RANKS)
        compiled = compiled_so_far()
        for first_robot in range(0, robots, engine.batching.micro_batch):
            take_step(engine, batches_of(engine, seed=first_robot), 1e-4)
        figures = count_step(engine, out.with_suffix(".launches.tsv"))
    figures |= {"graphs": compiled.graphs, "graph_breaks": graph_breaks()}
    figures["compiled_later"] = sum(compiled_so_far()) - sum(compiled)
    out.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
