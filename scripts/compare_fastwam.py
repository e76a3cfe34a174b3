"""Times Fast-WAM's own modules beside ours, on one GPU, with random weights, and prints the figures as JSON.

Give it a checkout of github.com/yuantianyuan01/FastWAM at commit 7faa711, whose code it runs; that needs einops,
imageio and rich. `speedup` is Fast-WAM's time over ours.
"""

import argparse
import gc
import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from fastwam_peer import Peer

from wamkit.configs.errors import UserError
from wamkit.data_prep.encoders import TINY
from wamkit.launchers.local.exit_status import report_errors
from wamkit.pipeline.bench import chunk, prepare, step
from wamkit.pipeline.bench.measure import Figures, device_name, measure, positive, rounded
from wamkit.pipeline.bench.shapes import (
    read_settings,
    training_batch,
)
from wamkit.pipeline.runtime.device import choose_device

PARTS = ["step", "act", "prepare"]


class Comparison:
    """Times both sides. Each public method is one `--part`, and returns its figures."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.settings, self.spec = read_settings(args)
        self.device = choose_device(self.settings.launch.device)
        self.peer = Peer(args.checkout, self.device, self.settings.train.weights)

    def step(self) -> Figures:
        """As `wam bench step`, fed ready latents. The two do not fit one GPU together, so one follows the other."""
        size = training_batch(None, self.settings.train)
        model = self.peer.model(self.spec)

        def timed(compiled: bool) -> Figures:
            work = step.single_rank_step(model, self.peer.loss(model, self.spec, size, compiled), self.settings.train)
            figures = measure(work, self.device, self.args.repeats)
            return figures | {"samples_per_s": rounded(1000 * size / figures["ms"]["median"])}

        theirs = {"eager": timed(compiled=False)} | timed(compiled=True)
        model = None
        return self._beside(theirs, step, [f"--repeats={self.args.repeats}"], "samples_per_s")

    def act(self) -> Figures:
        """Our `Policy.act`, and Fast-WAM's `infer_action` with its `compile_action_infer`, and without."""
        model = self.peer.model(self.spec, with_vae=True)
        repeats = self.args.repeats
        eager = measure(self.peer.chunk(model, self.spec, compiled=False), self.device, repeats)
        theirs = measure(self.peer.chunk(model, self.spec, compiled=True), self.device, repeats) | {"eager": eager}
        del model
        return self._beside(theirs, chunk, [f"--repeats={repeats}"])

    def prepare(self) -> Figures:
        """Times all of our `prepare` against Fast-WAM's VAE alone. Leaving its decoding out favours Fast-WAM."""
        theirs = measure(self.peer.encode(self.spec, self.args.batch), self.device, self.args.repeats)
        theirs["windows_per_second"] = rounded(1000 * self.args.batch / theirs["ms"]["median"])
        return self._beside(theirs, prepare, ["--rate-only", "--repeats=1"], "windows_per_second")

    def _beside(self, theirs: Figures, benchmark, options: list[str], rate: str | None = None) -> Figures:
        if self.args.peer_only:
            return {"fastwam": theirs}
        gc.collect()
        benchmark.add_arguments(parser := argparse.ArgumentParser())
        ours = benchmark.run(parser.parse_args([f"--config={self.args.config}", *options, *self.args.overrides]))
        speedup = ours[rate] / theirs[rate] if rate else theirs["ms"]["median"] / ours["ms"]["median"]
        return {"ours": ours, "fastwam": theirs, "speedup": rounded(speedup)}


def compare(args: argparse.Namespace) -> None:
    if not (args.checkout / "src/fastwam").is_dir():
        raise UserError(f"{args.checkout} is not a checkout of Fast-WAM: it has no src/fastwam")
    comparison = Comparison(args)
    parts = args.part or PARTS
    with_our_vae = set() if args.peer_only else {"act", "prepare"}
    if comparison.settings.prepare.encoders == TINY and (unlike := with_our_vae & set(parts)):
        raise UserError(f"--part {min(unlike)} needs Wan's VAE on both sides, and these settings have the tiny codec")
    figures = {"device": device_name(comparison.device), "precision": comparison.settings.train.precision}
    for part in parts:
        with redirect_stdout(sys.stderr):
            figures[part] = getattr(comparison, part)()
        print(part, json.dumps(figures[part]), file=sys.stderr)
    print(json.dumps(figures, indent=1))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default="libero", metavar="NAME|FILE", help="the sizes (default: libero)")
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--batch", type=positive, default=16, help="windows in Fast-WAM's prepare (default: 16)")
    parser.add_argument("--repeats", type=positive, default=5, help="timed runs of each side (default: 5)")
    parser.add_argument("--peer-only", action="store_true", help="do not time ours")
    return report_errors(partial(compare, parser.parse_intermixed_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
