"""Times `wam prepare` on made-up 512×512 AV1 video, beside PyAV's decoding alone, and at ten times the episodes."""

import argparse
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import av
import torch
from av.video.reformatter import VideoReformatter

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.spec import Inputs, Tile
from wamkit.data_prep import prepare as steps
from wamkit.data_prep.encoders import TINY
from wamkit.data_prep.robots import plan_robots
from wamkit.data_prep.worker import run_jobs
from wamkit.pipeline.bench.encoders import vae_flops, write_encoders
from wamkit.pipeline.bench.measure import (
    Figures,
    Floor,
    add_repeats,
    add_trace,
    device_name,
    peak_memory,
    positive,
    rounded,
    summarize_ms,
    time_call,
    write_trace,
)
from wamkit.pipeline.bench.shapes import add_settings, read_settings, refuse_settings
from wamkit.pipeline.bench.synthetic_video import write_dataset, write_video
from wamkit.pipeline.runtime.device import choose_device

CAMERAS = ("front", "wrist")  # These are used if the settings name no cameras.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this benchmark's options to `parser`."""
    add_settings(parser, "tiny")
    parser.add_argument("--episodes", type=positive, default=16, help="of the smaller dataset (default: 16)")
    parser.add_argument("--frames", type=positive, default=160, help="in an episode (default: 160, as in LIBERO)")
    parser.add_argument("--tile", type=positive, help="the side that a camera is resized to (default: 128 in tiny)")
    add_repeats(parser, 3)
    add_trace(parser)
    parser.add_argument("--rate-only", action="store_true", help="leave out the run at ten times the episodes")


def run(args: argparse.Namespace) -> Figures:
    """Returns the rate of preparing, and how its time and memory grow with ten times the episodes."""
    if args.tile and read_settings(args)[0].prepare.tiles:
        raise UserError(f"{args.config} gives each camera's size in prepare.tiles; leave out --tile")
    refuse_settings(args, ("prepare.stride", "prepare.thin", "prepare.copies"), "the rate is for one window a frame")
    overrides = [f"prepare.tile_height={args.tile}", f"prepare.tile_width={args.tile}"] if args.tile else []
    settings, _ = read_settings(args, *overrides)
    windows = args.episodes * args.frames
    with TemporaryDirectory(prefix="wamkit-bench-") as name:
        folder = Path(name)
        if settings.prepare.encoders != TINY:
            write_encoders(folder / "encoders")
            settings = read_settings(args, *overrides, f"prepare.encoders={folder / 'encoders'}")[0]
        cameras = [tile.camera for tile in settings.prepare.tiles] if settings.prepare.tiles else CAMERAS
        for seed, camera in enumerate(cameras):
            write_video(folder / f"{camera}.mp4", args.frames, seed)
        source = write_dataset(folder, args.episodes, args.frames)
        figures = {"windows": windows} | _in_new_process(source, windows, settings, args.repeats, args.trace)
        if not args.rate_only:
            source = write_dataset(folder, 10 * args.episodes, args.frames)
            large = _in_new_process(source, 10 * windows, settings, 0, None)
            figures["time_ratio_at_ten_times"] = round(1000 * large["first_call_s"] / figures["ms"]["median"], 1)
            figures["memory_ratio_at_ten_times"] = round(large["peak_mb"] / figures["peak_mb"], 2)
    return figures


def _in_new_process(source: Path, windows: int, settings: Settings, repeats: int, trace: Path | None) -> Figures:
    """Measures in a new process, since peak memory is a process's own. What libraries print there goes to stderr."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as pool:
        return pool.submit(_measure, source, windows, settings, repeats, trace).result()


def _measure(source: Path, windows: int, settings: Settings, repeats: int, trace: Path | None) -> Figures:
    device = choose_device(settings.launch.device)
    out = source.with_name("shards")

    def prepare() -> None:
        (plan,) = plan_robots([str(source)], str(out), settings.prepare)
        run_jobs(plan, steps.begin(plan), device)
        steps.finish(plan)

    def timed() -> float:
        seconds = time_call(prepare, device)
        shutil.rmtree(out)
        return seconds

    inputs = plan_robots([str(source)], str(out), settings.prepare)[0].inputs
    first = timed()
    memory = peak_memory(device)
    figures: Figures = {"first_call_s": round(first, 3), "peak_mb": round(1e9 * memory["peak_host_memory_gb"] / 2**20)}
    figures |= memory
    if not repeats:
        return figures
    pyav_seconds = []
    our_seconds = []
    for _ in range(repeats):  # The two alternate, so that both meet the same load on the machine.
        pyav_seconds.append(time_call(partial(_pyav_alone, source, inputs), device))
        our_seconds.append(timed())
    pyav = median(pyav_seconds)
    ours = median(our_seconds)
    figures |= {
        "device": device_name(device),
        "ms": summarize_ms(our_seconds),
        "windows_per_second": rounded(windows / ours),
        "pyav_frames_per_second": round(windows / pyav),  # A frame counts once for all cameras.
        "share_of_pyav": round(pyav / ours, 2),
    }
    if inputs.encoders.name != TINY:
        floor = Floor.of(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
        figures |= floor.report(floor.seconds(windows * vae_flops(inputs, inputs.video_frames)), 1000 * ours)
    if trace:
        write_trace(prepare, device, trace)
        shutil.rmtree(out)
    return figures


def _pyav_alone(source: Path, inputs: Inputs) -> None:
    """Decodes a file of each camera at once and keeps the scaler, which beats FFmpeg's threads and `to_ndarray`."""
    files = [(path, tile) for tile in inputs.tiles for path in (source / tile.camera).iterdir()]
    threads = max(1, (os.cpu_count() or 1) // len(inputs.tiles))
    with ThreadPoolExecutor(len(inputs.tiles)) as pool:
        list(pool.map(partial(_decode, threads=threads), *zip(*files, strict=True)))


def _decode(path: Path, tile: Tile, threads: int) -> None:
    scaler = VideoReformatter()
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = threads
        for frame in container.decode(video=0):
            scaler.reformat(frame, tile.width, tile.height, "rgb24", threads=1).to_ndarray()
