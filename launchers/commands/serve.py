"""`wam serve MODEL`."""

import argparse
import gc
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any, get_args

from wamkit.configs.load import validate
from wamkit.configs.serve import API_KEY, Preset, ServeSettings
from wamkit.configs.settings import AttentionBackend


def add_loading(parser: argparse.ArgumentParser) -> None:
    """The options of `Policy.from_pretrained`."""
    group = parser.add_argument_group("loading the model")
    group.add_argument("--revision", help="of a Hub model: a branch, tag or commit")
    group.add_argument("--device", help="(default: cuda if there is one)")
    group.add_argument("--text-device", metavar="DEVICE", help="cpu keeps the 11 GB text encoder off the GPU")
    group.add_argument("--precision", choices=["fp32", "bf16", "fp8"], help="(default: as stored)")
    group.add_argument("--attention", choices=get_args(AttentionBackend), help="its kernels on a GPU (default: auto)")
    group.add_argument("--video-steps", type=int, metavar="N", help="video passes for each chunk (default: as stored)")
    group.add_argument("--encoders", metavar="DIR", help="a folder that stands in for the encoders' Hub name")
    group.add_argument("--clip", action="store_true", help="hold actions to the range seen in training")
    group.add_argument("--allow-padding", action="store_true", help="for a model trained on frames with black bars")


def loading_of(args: argparse.Namespace) -> dict[str, Any]:
    names = (
        "revision",
        "device",
        "text_device",
        "precision",
        "attention",
        "video_steps",
        "encoders",
        "clip",
        "allow_padding",
    )
    return {name: vars(args)[name] for name in names}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(name: str, meaning: str, **more: Any) -> None:
        default = ServeSettings.model_fields[name.replace("-", "_")].default
        parser.add_argument(f"--{name}", help=meaning + ("" if default is None else f" (default: {default})"), **more)

    parser.add_argument("model", metavar="MODEL", help="a model folder, URL or Hub name")
    option("host", f"any but a loopback address needs {API_KEY} in the environment")
    option("port", "0 takes a free one", metavar="N")
    option("preset", "the client's conventions", choices=get_args(Preset))
    option("prompt", "the instruction, for requests that have none", metavar="TEXT")
    option("seed", "of the noise, for requests that have none; otherwise it is new each time", metavar="N")
    option("cameras", "the client's names for the model's cameras, in their order", metavar="A,B")
    option("camera-size", "of an ALOHA's frames, before the client pads them", nargs=2, metavar=("HEIGHT", "WIDTH"))
    option("reset-pose", "the joint angles at which an ALOHA arm starts", nargs=6, metavar="ANGLE")
    option("max-batch", "requests that run together", metavar="N")
    option("max-clients", "connections at once", metavar="N")
    option("max-message-mb", "a larger request closes its connection", metavar="N")
    add_loading(parser)


def run(args: argparse.Namespace) -> None:
    given = {name: value for name in ServeSettings.model_fields if (value := vars(args)[name]) is not None}
    settings = validate(ServeSettings, given)

    from wamkit.checkpoints.folder import read_model
    from wamkit.pipeline.inference.policy import Policy
    from wamkit.pipeline.inference.server import Server

    config = read_model(args.model, args.revision).config
    server = Server(config.spec, settings, os.environ.get(API_KEY))
    server.metadata |= config.identity(args.precision, args.clip, args.video_steps)
    with server.running(Policy.from_pretrained(args.model, **loading_of(args))), suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print(f"Serving at {server.url}", flush=True)
        # A closed connection keeps its last message until a full collection, which Python seldom makes.
        # Without torch's objects to walk, one is too short to stall a robot.
        gc.freeze()
        while True:
            time.sleep(0.5)
            gc.collect()
