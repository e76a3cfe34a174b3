"""Runs, model folders and policies with random weights, made in milliseconds."""

import json

import numpy as np
import torch

from wamkit.checkpoints import store
from wamkit.checkpoints.export import export_model
from wamkit.checkpoints.tensors import write_tensors
from wamkit.configs.load import load_settings
from wamkit.configs.model import Architecture
from wamkit.configs.spec import Encoders, Inputs, ModelSpec, Scaling, Statistics, Tile
from wamkit.configs.system import storage
from wamkit.data_prep.encoders import load_text_encoder, load_video_encoder
from wamkit.pipeline import Policy
from wamkit.pipeline.model.initial import random_weight
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import load_weights, stored_shapes, weight_table

SIZES = dict(layers=1, heads=2, head_dim=32, width=32, ffn=32, action_width=16, action_ffn=16, freq_dim=16)  # noqa: C408
KINDS = {
    "simple": {},
    "latent": {"paradigm": "latent"},
    "explicit": {"paradigm": "explicit"},
    "zeros": {"future": "zeros"},
    "queries": {"future": "queries"},
    "no state": {"state_dim": 0},
}


def statistics(size):
    return Statistics(min=[-1.0] * size, max=[3.0] * size, mean=[0.5] * size, std=[2.0] * size)


def make_spec(cameras=("front", "wrist"), action_dim=7, state_dim=8, inputs=(), **architecture):
    tiles = [Tile(camera=camera, height=32, width=32, left=32 * number) for number, camera in enumerate(cameras)]
    plain = {"tiles": tiles, "fps": 20, "encoders": Encoders(name="tiny"), "prompt": "{task}", "text_len": 16}
    return ModelSpec(
        architecture=Architecture(**SIZES | {"action_steps": 2} | architecture),
        inputs=Inputs(**plain | {"text_dim": 64} | dict(inputs), action_dim=action_dim, state_dim=state_dim),
        scaling=Scaling(mode="minmax", action=statistics(action_dim), state=statistics(state_dim)),
    )


def random_weights(spec, seed=0):
    shapes = stored_shapes(weight_table(WorldActionModel.on_meta(spec)))
    return {name: random_weight(name, shapes, seed) for name in shapes}


def lively_weights(spec):
    """PyTorch's usual start nearly closes the gates, and the actions would then show little of the video expert."""
    return {name: w * 3**0.5 if w.ndim > 1 else w for name, w in random_weights(spec).items()}


def policy_of(spec, device="cpu", dtype=torch.float32, encoders=None, **options):
    model = load_weights(WorldActionModel.on_meta(spec), lively_weights(spec), torch.device(device), dtype, "random")
    video = load_video_encoder(spec.inputs.encoders, device, encoders)
    return Policy(spec, model, video, load_text_encoder(spec.inputs, "cpu", encoders), **options)


def make_run(url, spec=None, step=3, run_id="a", overrides=(), weights=None, metrics=False):
    """Commits a checkpoint whose weights lie in two files, as two ranks leave them, and returns the weights."""
    url, spec = str(url), spec or make_spec()
    weights = weights or random_weights(spec, step)
    settings = load_settings("tiny", [f"run.dir={url}", *overrides]).model_dump(mode="json")
    run = store.Run(
        id=run_id, settings=settings, spec=spec, data_version=1, data_fingerprint="f", data_summary="9 windows", steps=9
    )
    files = ["a.safetensors", "b.safetensors"]
    for rank, file in enumerate(files):
        write_tensors(storage.join(store.checkpoint_url(url, step), file), dict(list(weights.items())[rank::2]))
    store.write_run(url, run)
    store.commit(url, store.CheckpointManifest(run=run, progress=store.Progress(step=step), files={"weights": files}))
    if metrics:
        rows = [
            {"step": n, "loss": 4 / n, "loss_video": 1 / n, "loss_action": 1 / n, "action_mse": 1 / n}
            for n in range(1, 10)
        ]
        rows[1] |= {"loss": None, "loss_video": None, "loss_action": None, "skipped": True}
        lines = "".join(json.dumps(row) + "\n" for row in rows) + '{"step": 1'
        storage.write_bytes(storage.join(url, "metrics.jsonl"), lines.encode())
    return weights


def make_model(folder, spec=None, **options):
    make_run(folder / "run", spec, **options)
    export_model(str(folder / "run"), str(folder / "model"))
    return folder / "model"


def observe(spec, seed=0):
    """The arguments of `Policy.act`."""
    generator = np.random.default_rng(seed)
    return {
        "images": {tile.camera: generator.integers(0, 256, (40, 40, 3), np.uint8) for tile in spec.inputs.tiles},
        "state": generator.uniform(-1, 3, spec.inputs.state_dim),
        "instruction": f"push block {seed % 3}" + " now" * (seed % 2),
        "seed": seed,
    }
