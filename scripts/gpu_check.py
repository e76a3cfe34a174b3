"""`make gpu-check`: the GPU tests, and every figure that has a target on one H100.

Each part is a process of its own, which leaves NAME.json and NAME.log, so one that fails loses nothing of the others.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from gpu_targets import summarise

from wamkit.checkpoints.metrics import read_metrics

ROOT = Path(__file__).parents[1]
WAM = [sys.executable, "-m", "wamkit.launchers"]
TRAIN_STEPS = 100
FP8 = "train.precision=fp8"
SHALLOW = ["--repeats=1", "model.layers=2"]
# For trying this script itself where there is no GPU.
REHEARSAL = ["--config=tiny", "model.layers=1", "model.action_steps=2", "train.max_micro_batch=2", "launch.device=cpu"]

BENCHMARKS = {
    "step": ["step"],
    "chunk": ["chunk", "--repeats=300"],
    "step-fp8": ["step", FP8],
    "chunk-fp8": ["chunk", "--repeats=300", FP8],
    "prepare": ["prepare", "--config=libero", "--rate-only", "--episodes=10", "--repeats=1"],
}
# These have no target, and run only when named.
MORE = {
    "tune": [],  # This is a script, and no benchmark.
    "trace-step": ["step", "--repeats=1"],
    "trace-chunk": ["chunk", "--repeats=1"],
    "paradigms": ["chunk", "--repeats=100", "--each=model.paradigm=latent,explicit"],
    "chunk-sizes": ["chunk", "--repeats=100", "--each=config=libero,robotwin", "--each=batch=1,8"],
    "step-sizes": ["step", "--each=config=libero,robotwin", "--each=batch=4,16"],
    "step-attention": ["step", "--each=train.attention=cudnn,flash"],
    "chunk-attention": ["chunk", "--repeats=100", "--each=train.attention=cudnn,flash"],
    "draws": ["step", "--each=train.action_draws=4,8"],
    "server": ["server", "--real-size"],
    "loader": ["loader", "--workers=2"],
    "checkpoint": ["checkpoint", "--repeats=1"],
    "export": ["export", "--repeats=1", "model.layers=12"],
}
PEER = {f"fastwam-{part}": ["--peer-only", f"--part={part}"] for part in ("step", "act", "prepare")}
TESTS = sorted(file.stem for file in ROOT.glob("tests/test_*.py") if "mark.gpu" in file.read_text())
UNTIMED = [*TESTS, "accuracy"]
# ZeRO 2 takes more of the host's time for each gradient, which shows if the GPU has to wait for it.
TRAINING = {"train": "train.precision=bf16", "train-fp8": FP8, "train-zero1": "parallel.zero=1"}
# These tell the most, so they come before anything else can use up a short turn on a GPU.
FIRST = ("step", "chunk", "train")


class Check:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.out = args.out
        self.scratch = scratch
        self.failed: dict[str, str] = {}
        self.sizes = REHEARSAL if args.rehearse else []
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(scratch / "compiled"), "XDG_CACHE_HOME": str(scratch / "home")}
        self.environment = os.environ | caches

    def run(self, parts: list[str]) -> None:
        self._run_group([name for name in FIRST if name in parts])
        self._run_group([name for name in parts if name not in FIRST])

    def _run_group(self, parts: list[str]) -> None:
        # Compiling takes most of the time and little of the GPU, so the parts first do that side by side.
        early = {name: self._command(name) for name in parts if name in UNTIMED}
        for name in parts:
            if name.startswith(("step", "chunk")) and name in BENCHMARKS:
                early[f"compile-{name}"] = [*self._command(name), *SHALLOW]
            elif name == "fastwam-act":
                early[f"compile-{name}"] = [*self._command(name), "--repeats=1"]
        with ThreadPoolExecutor(max(1, len(early))) as pool:
            list(pool.map(self._run, early, early.values()))
        # The kernels stay, but not the launch settings that were chosen on a busy GPU.
        shutil.rmtree(self.scratch / "home", ignore_errors=True)
        for tuning in list(self.scratch.rglob("*.best_config")):
            tuning.unlink()
        for name in parts:
            if name in TRAINING:
                self._train(name)
            elif name not in early:
                self._run(name, self._command(name))
            self.report()

    def _command(self, name: str) -> list[str]:
        if name in TESTS:
            return [sys.executable, "-m", "pytest", "-v", "-m", "gpu", str(ROOT / f"tests/{name}.py")]
        if name == "accuracy":
            return [*WAM, "bench", "accuracy", "--batch=16", "model.layers=4", *self.sizes]
        if name in PEER:
            script = ROOT / "scripts/compare_fastwam.py"
            return [sys.executable, str(script), self.args.fastwam, *PEER[name], "--repeats=10", *self.sizes]
        if name == "tune":
            return [sys.executable, str(ROOT / "scripts/tune_fused.py"), *self.sizes]
        trace = [f"--trace={self.out / name}.json.gz"] if name.startswith("trace-") else []
        return [*WAM, "bench", *(BENCHMARKS | MORE)[name], *trace, *self.sizes]

    def _train(self, name: str) -> None:
        """`wam train` at 12 layers, on the bundled demos at LIBERO's token count. Each run sees the same noise."""
        shards = self.scratch / "shards"
        run_dir = self.scratch / name
        steps = 3 if self.args.rehearse else TRAIN_STEPS
        side = ["prepare.tile_height=224", "prepare.tile_width=448"]
        sizes = ["prepare.tile_height=32", "prepare.tile_width=32"] if self.args.rehearse else side
        words = ["--config=libero", "prepare.tiles=null", "prepare.encoders=tiny", *sizes, "model.layers=12"]
        words += ["model.init=null", "data.zero_pad_actions=[]", "train.global_batch=16", "train.steps=1000"]
        words += ["launch.processes=1", TRAINING[name], *self.sizes]
        if not (shards / "manifest.json").exists():
            self._run("shards", [*WAM, "prepare", "sample", f"--out={shards}", *words, "launch.device=cpu"])
        # It is ended before its last step, which would write a checkpoint of 30 GB.
        command = [*WAM, "train", *words, f"data.shards={shards}", f"run.dir={run_dir}"]
        self._run(name, command, until=lambda: len(read_metrics(str(run_dir))) >= steps)
        (self.out / f"{name}.json").write_text(json.dumps(read_metrics(str(run_dir))[:steps], indent=1))

    def _run(self, name: str, command: list[str], until: Callable[[], bool] = lambda: False) -> None:
        start = time.monotonic()
        log = self.out / f"{name}.log"
        result = self.out / f"{name}.json"
        gives_json = name not in (*TESTS, "shards", *TRAINING) and not name.startswith("compile-")
        with log.open("w") as errors, result.open("w") if gives_json else nullcontext(errors) as output:
            process = subprocess.Popen(command, stdout=output, stderr=errors, env=self.environment, process_group=0)
            try:
                while process.poll() is None and not until() and time.monotonic() - start < self.args.timeout:
                    time.sleep(0.2)
                status = 0 if until() else process.poll()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        outcome = "done" if status == 0 else f"{'timed out' if status is None else 'failed'}; see {log}"
        print(f"{name}: {outcome} ({time.monotonic() - start:.0f} s)", file=sys.stderr, flush=True)
        # Compiling ahead only saves time, and the part itself will tell whether it works.
        if status != 0 and not name.startswith("compile-"):
            self.failed[name] = outcome

    def report(self) -> dict:
        summary = summarise(self.out, not self.args.has_times) | {"failed": self.failed}
        (self.out / "summary.json").write_text(json.dumps(summary, indent=1, ensure_ascii=False))
        return summary


def main(argv: list[str] | None = None) -> int:
    usual = list(dict.fromkeys([*FIRST, *UNTIMED, *BENCHMARKS, *PEER, *TRAINING]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(usual)}; also {' '.join(MORE)}")
    parser.add_argument("--fastwam", metavar="PATH", help="a checkout of Fast-WAM, to time beside ours")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--timeout", type=float, default=300, metavar="S", help="for each part (default: 300)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - {*usual, *MORE}:
        parser.error(f"there is no part {min(unknown)}; --help lists them")
    if not args.fastwam and set(args.parts) & set(PEER):
        parser.error("Fast-WAM's parts need its checkout: --fastwam PATH, or FASTWAM=PATH for make")
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit("make gpu-check needs a GPU; --rehearse tries the script on a CPU")
    args.has_times = not args.rehearse and not torch.cuda.get_device_name().startswith("Stand-in")
    if not args.has_times:
        args.out /= "rehearsal"  # Its figures must never stand beside a GPU's.
    parts = args.parts or [name for name in usual if args.fastwam or name not in PEER]
    args.out.mkdir(parents=True, exist_ok=True)
    # A whole run must not set an earlier one's figures beside its own.
    for name in args.parts or [*usual, *MORE]:
        (args.out / f"{name}.json").unlink(missing_ok=True)
    with TemporaryDirectory(prefix="wamkit-") as scratch:
        check = Check(args, Path(scratch))
        check.run(parts)
    print(json.dumps(check.report(), indent=1, ensure_ascii=False))
    return int(bool(check.failed))


if __name__ == "__main__":
    sys.exit(main())
