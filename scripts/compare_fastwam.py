"""Times Fast-WAM's own modules beside ours, on one device, with random weights, and prints the figures as JSON.

Give it a checkout of github.com/yuantianyuan01/FastWAM at commit 45d8e14, whose code it runs; that needs einops,
imageio and rich. `speedup` is Fast-WAM's median time over ours.
"""

import argparse
import gc
import json
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
import torch
from fastwam_peer import Peer

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.spec import WINDOW_FRAMES, ModelSpec
from wamkit.data_prep.encoders import TINY
from wamkit.launchers.cli import report_errors
from wamkit.pipeline.bench import chunk, prepare, step
from wamkit.pipeline.bench.encoders import random_codec
from wamkit.pipeline.bench.measure import Figures, Work, device_name, measure, positive, rounded, seconds_of, spread
from wamkit.pipeline.bench.shapes import (
    random_observation,
    random_policy,
    random_trainee,
    read_settings,
    refuse_settings,
    training_batch,
)
from wamkit.pipeline.device import choose_device, keep_freed_memory
from wamkit.pipeline.model.linear import lacks_units

DEPTHS = (2, 4)  # A shallow model flatters us, so what counts is the cost of one more layer.


def backward(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> None:
    loss().backward()
    model.zero_grad()


class OurTrainee:
    """One for each process."""

    timed: Work

    @classmethod
    def build(cls, settings: Settings, spec: ModelSpec, device: torch.device, batch: int) -> None:
        model = random_trainee(settings, spec, device)
        cls.timed = partial(seconds_of, partial(backward, model, step.loss_of(model, spec, batch)), device)
        keep_freed_memory(device)

    @classmethod
    def run(cls) -> None:
        cls.timed()


class Comparison:
    """Each public method is a part."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.settings, self.spec = read_settings(args)
        self.device = choose_device(self.settings.launch.device)
        self.peer = Peer(args.checkout, self.device, self.settings.train.weights)

    def layer(self) -> Figures:
        """Forward and backward."""

        def at(layers: int) -> Figures:
            # wamkit's trainer changes how its process allocates, which must not reach Fast-WAM or the other parts.
            with ProcessPoolExecutor(1, get_context("spawn")) as apart:
                settings, spec = read_settings(self.args, f"model.layers={layers}")
                apart.submit(OurTrainee.build, settings, spec, self.device, self.args.batch).result()
                model = self.peer.model(spec)
                theirs = partial(backward, model, self.peer.loss(model, spec, self.args.batch))
                return self._in_turn((lambda: apart.submit(OurTrainee.run).result(), theirs))[0]

        # One depth after the other, since both may not fit in memory.
        return {"batch": self.args.batch} | self._by_depth(*map(at, DEPTHS))

    def vae(self) -> Figures:
        """One frame."""
        ours, theirs = random_codec(self.spec.inputs, self.device), self.peer.vae(self.peer.dtype)
        ours.vae.to(self.peer.dtype)  # Left alone, it takes float32 on a CPU.
        frame = torch.randint(256, (1, 3, 1, *self.spec.inputs.image_size), dtype=torch.uint8, device=self.device)
        scaled = (frame / 127.5 - 1).to(self.peer.dtype)
        with torch.no_grad():
            return self._in_turn((partial(ours.encode, frame), partial(theirs.encode, scaled, self.device)))[0]

    def latent(self) -> Figures:
        """A `latent` chunk from the latents of a frame, with an instruction that has been seen before."""

        def pair(layers: int) -> tuple[Work, Work]:
            words = (f"model.layers={layers}", "model.paradigm=latent")
            settings, spec = read_settings(self.args, *words)
            # The tiny codec stands in for the VAE, and its time counts against us.
            tiny = spec.inputs.encoders.model_copy(update={"name": TINY})
            spec = spec.model_copy(update={"inputs": spec.inputs.model_copy(update={"encoders": tiny})})
            ours = partial(random_policy(settings, spec, self.device).act, *random_observation(spec))
            return ours, self.peer.chunk(self.peer.model(spec), spec)

        return self._by_depth(*self._in_turn(*map(pair, DEPTHS)))

    def step(self) -> Figures:
        """As `wam bench step`, fed ready latents. The two do not fit one GPU together, so one follows the other."""
        size, model = training_batch(None, self.settings.train), self.peer.model(self.spec)
        work = step.one_ranks_step(model, self.peer.loss(model, self.spec, size), self.settings.train)
        theirs = measure(work, self.device, self.args.repeats)
        del model, work
        theirs["samples_per_s"] = rounded(1000 * size / theirs["ms"]["median"])
        return self._beside(theirs, step, [f"--repeats={self.args.repeats}"], "samples_per_s")

    def act(self) -> Figures:
        """Our `Policy.act`, and Fast-WAM's `infer_action` with both experts compiled into CUDA graphs."""
        model, repeats = self.peer.model(self.spec, with_vae=True), self.args.repeats
        work = self.peer.chunk(model, self.spec)
        eager = measure(work, self.device, repeats)
        self.peer.compile(model)
        theirs = measure(work, self.device, repeats) | {"eager": eager}
        del model, work
        return self._beside(theirs, chunk, [f"--repeats={repeats}"])

    def prepare(self) -> Figures:
        """All of our `prepare`, and Fast-WAM's VAE alone on windows that are ready, which its loader can only slow."""
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        shape = (self.args.batch, 3, WINDOW_FRAMES, *self.spec.inputs.image_size)
        work = partial(self.peer.vae(dtype).encode, torch.rand(shape, device=self.device, dtype=dtype), self.device)
        with torch.no_grad():
            theirs = measure(work, self.device, self.args.repeats)
        theirs["windows_per_second"] = rounded(1000 * self.args.batch / theirs["ms"]["median"])
        return self._beside(theirs, prepare, ["--rate-only", "--repeats=1"], "windows_per_second")

    def _in_turn(self, *pairs: tuple[Work, Work]) -> list[Figures]:
        """For each pair of ours and theirs. All take turns, so that a slow spell of the machine meets all alike."""
        warm_up = 0 if self.args.cold else 3 if self.device.type == "cuda" else 1
        rounds = range(warm_up + self.args.repeats)
        # Theirs goes first, so that what a cold start costs cannot be taken off our layer.
        turns = [[[seconds_of(work, self.device) for work in reversed(pair)] for pair in pairs] for _ in rounds]
        return [
            {"ours_ms": spread(ours), "fastwam_ms": spread(theirs), "speedup": rounded(median(theirs) / median(ours))}
            for theirs, ours in np.transpose(turns[warm_up:], (1, 2, 0))
        ]

    def _by_depth(self, shallow: Figures, deep: Figures) -> Figures:
        ours, theirs = (
            (deep[side]["median"] - shallow[side]["median"]) / (DEPTHS[1] - DEPTHS[0])
            for side in ("ours_ms", "fastwam_ms")
        )
        more = {"ours_ms": rounded(ours), "fastwam_ms": rounded(theirs), "speedup": rounded(theirs / ours)}
        return {f"{DEPTHS[0]}_layers": shallow, f"{DEPTHS[1]}_layers": deep, "one_more_layer": more}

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
    parts = args.part or (
        ["step", "act", "prepare"] if comparison.device.type == "cuda" else ["layer", "vae", "latent"]
    )
    if {"layer", "latent"} & set(parts):
        refuse_settings(args, ("model.layers",), f"layer and latent compare {DEPTHS[0]} layers with {DEPTHS[1]}")
    with_our_vae = {"vae"} if args.peer_only else {"vae", "act", "prepare"}
    if comparison.settings.prepare.encoders == TINY and (unlike := with_our_vae & set(parts)):
        raise UserError(f"--part {min(unlike)} needs Wan's VAE on both sides, and these settings have the tiny codec")
    figures = {"device": device_name(comparison.device), "precision": comparison.settings.train.precision}
    # If so, bf16 ratios mostly show that wamkit multiplies in float32 there, and Fast-WAM does not.
    figures["lacks_bf16_units"] = lacks_units(torch.empty(0, dtype=torch.bfloat16, device=comparison.device))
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
    parts = ["layer", "vae", "latent", "step", "act", "prepare"]
    parser.add_argument("--part", action="append", choices=parts, help="default: the first three, or on a GPU the rest")
    parser.add_argument("--batch", type=positive, default=4, help="of layer, and of Fast-WAM's prepare (default: 4)")
    parser.add_argument("--repeats", type=positive, default=5, help="timed runs of each side (default: 5)")
    parser.add_argument("--cold", action="store_true", help="in layer, vae and latent, do not warm up")
    parser.add_argument("--peer-only", action="store_true", help="in step, act and prepare, do not time ours")
    return report_errors(partial(compare, parser.parse_intermixed_args(argv)))


if __name__ == "__main__":
    sys.exit(main())
