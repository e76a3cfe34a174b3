"""Kills a two-process run with SIGKILL at random moments, and checks that it ends as a run left alone does."""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from wamkit.checkpoints import store
from wamkit.checkpoints.metrics import read_metrics

WAM = [sys.executable, "-m", "wamkit.launchers"]
SMALL = ["prepare.tile_height=32", "prepare.tile_width=32", "train.global_batch=8", "validation.windows=8"]
SMALL += ["model.width=128"]


def uncommitted(run: Path) -> set[Path]:
    return {folder for folder in run.glob("checkpoints/*") if not (folder / "manifest.json").exists()}


def kill_once(command: list[str], run: Path, generator: random.Random, during_save: bool) -> bool:
    """Returns whether the kill left a save unfinished."""
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)

    def wait(condition):
        while not condition():
            assert process.poll() is None, "the run ended before it was killed"
            time.sleep(0.002)

    before = store.committed_steps(str(run))
    if during_save or generator.random() < 0.8:
        # On a slow machine a kill soon after the first step would come before any commit, and nothing would resume.
        wait(lambda: store.committed_steps(str(run))[-1:] != before[-1:])
        time.sleep(generator.uniform(0, 0.3))
        if during_save:
            wait(lambda: uncommitted(run))
            time.sleep(generator.uniform(0, 0.02))
    else:
        time.sleep(generator.uniform(0, 8))  # while it starts or loads
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return bool(uncommitted(run))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    generator, steps = random.Random(args.seed), 12 * args.kills
    with TemporaryDirectory() as folder:
        shards, alone, killed = (Path(folder, name) for name in ("shards", "alone", "killed"))
        subprocess.run([*WAM, "prepare", "sample", f"--out={shards}", *SMALL], check=True)
        train = [*WAM, "train", *SMALL, f"data.shards={shards}", f"train.steps={steps}", "checkpoint.every=3"]
        train += ["launch.processes=2", "launch.device=cpu", "parallel.zero=2"]
        subprocess.run([*train, f"run.dir={alone}"], check=True)
        cut = 0
        for number in range(1, args.kills + 1):
            cut += kill_once([*train, f"run.dir={killed}"], killed, generator, during_save=number % 3 == 0)
            print(f"kill {number}: checkpoints {store.committed_steps(str(killed))}", flush=True)
        subprocess.run([*train, f"run.dir={killed}"], check=True)

        got, want = ([(line["step"], line["loss"]) for line in read_metrics(str(run))] for run in (killed, alone))
        assert got == want
        assert [step for step, _ in got] == list(range(1, steps + 1))
        for kind in store.KINDS:
            ours, theirs = (store.find_checkpoint(str(run)).tensors(kind) for run in (killed, alone))
            assert all(ours[name].equal(theirs[name]) for name in theirs)
        assert cut, "no kill fell during a save"
        print(f"{args.kills} kills, {cut} with a save unfinished: the same bits, and each of {steps} steps once.")


if __name__ == "__main__":
    main()
