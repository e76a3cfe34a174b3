"""Times wamkit's everyday commands, each in a new process, on a small and a large input. It prints a Markdown table.

Both sizes use the `tiny` encoders and widths, so that the times are wamkit's own and not those of the arithmetic.
"""

import argparse
import shlex
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import psutil

COLOURS = Path(__file__).resolve().parents[1] / "tests/data/colours_v30"
# A source, and the model's settings.
SIZES = {"Small": (COLOURS, "model.layers=3"), "Large": ("sample", "model.layers=30")}
TRAIN = "wam train --config tiny {model} train.global_batch=2 validation.windows=2 data.workers=1 data.shards=shards"
RESUME = "Resume, until the first step is logged"
COMMANDS = {
    "`import torch`, for comparison": "import torch",
    "`wam settings`": "wam settings",
    "`wam prepare`": "wam prepare {source} --out shards --config tiny",
    "The same again, with nothing changed": "wam prepare {source} --out shards --config tiny",
    "`wam inspect` of the shards": "wam inspect shards",
    "`Dataset`, 200 windows by index": (
        "import wamkit; data = wamkit.Dataset('shards'); [data[n * len(data) // 200] for n in range(200)]"
    ),
    "`Dataset.stream`, all windows": "import wamkit; sum(1 for _ in wamkit.Dataset('shards').stream(shuffle=True))",
    "`wam train`, one step, with quantiles": f"{TRAIN} data.normalization=quantile run.dir=run train.steps=1",
    RESUME: f"{TRAIN} data.normalization=quantile run.dir=run train.steps=3",
    "Fine-tune that run for one step, with a frozen video expert and idle frames trimmed": (
        f"{TRAIN} model.init=run model.freeze_video=true data.trim_idle=true run.dir=tuned train.steps=1"
    ),
    "`wam export`": "wam export run --out model",
    "`Policy.from_pretrained` of the run": "import wamkit; wamkit.Policy.from_pretrained('run')",
    "`wam replay --video` of an episode": "wam replay model {source} --episode 0 --replan 32 --video future.mp4",
}


def cpu_seconds(process: psutil.Process) -> float:
    """Returns the CPU time of a running `process` with its children."""
    return sum(sum(each.cpu_times()[:4]) for each in [process, *process.children(recursive=True)])


def time_command(command: str, folder: Path, until_step: bool) -> tuple[float, float]:
    """Returns the seconds and CPU seconds of a `wam` command or a line of Python, to its end or its first step."""
    words = ["-m", "wamkit.launchers", *shlex.split(command)[1:]] if command.startswith("wam ") else ["-c", command]
    before = sum(psutil.Process().cpu_times()[2:4])
    start = time.perf_counter()
    times = None
    with TemporaryFile("w+") as log, psutil.Popen([sys.executable, *words], cwd=folder, stdout=log, stderr=log) as job:
        while until_step and not times and job.poll() is None:
            if (folder / "run/metrics.jsonl").read_text().count("\n") > 1:
                times = time.perf_counter() - start, cpu_seconds(job)
            time.sleep(0.02)
        if job.wait() or (until_step and not times):
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    return times or (time.perf_counter() - start, sum(psutil.Process().cpu_times()[2:4]) - before)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"| Work | {' | '.join(SIZES)} |\n| --- | --- | --- |")
    with TemporaryDirectory() as small, TemporaryDirectory() as large:
        for label, template in COMMANDS.items():
            cells = []
            for folder, (source, model) in zip((small, large), SIZES.values(), strict=True):
                command = template.format(source=shlex.quote(str(source)), model=model)
                seconds, cpu = time_command(command, Path(folder), until_step=label == RESUME)
                cells.append(f"{seconds:.1f} s; CPU {cpu:.1f} s")
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
