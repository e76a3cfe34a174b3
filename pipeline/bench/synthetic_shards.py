"""Writes a synthetic shard set of any size: a few random records, and an index that names them many times."""

import math
from contextlib import closing

import numpy as np
import torch

from wamkit.configs.spec import LATENT_CHANNELS, Inputs
from wamkit.data_prep import shards
from wamkit.data_prep.shards.layout import MANIFEST, index_path, version_path
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS

# Only this much is really stored. At LIBERO's sizes, it is 120 MB of windows and 80 MB of text.
PARTS = 8
PART_WINDOWS = 256
STORED_TEXTS = 256
EPISODE_WINDOWS = 256


def make_shards(url: str, inputs: Inputs, windows: int, instructions: int) -> None:
    """Writes a shard set of `windows` windows to `url`. Window i has instruction i modulo `instructions`."""
    _write_records(url, inputs, min(instructions, STORED_TEXTS))
    stored = shards.ShardSet(url)
    index = stored.index(0)
    episodes = math.ceil(windows / EPISODE_WINDOWS)
    with closing(StagingArea(url, "commit")) as stage:
        with (stage.folder / "windows.bin").open("wb") as file:
            for start in range(0, windows, 1 << 18):
                numbers = np.arange(start, min(start + (1 << 18), windows))
                rows = index.windows[numbers % len(index.windows)]
                rows["episode"], rows["frame"] = divmod(numbers, EPISODE_WINDOWS)
                rows["text"] = numbers % instructions
                rows.tofile(file)
        np.resize(index.text, instructions).tofile(stage.folder / "text.bin")
        table = np.resize(index.episodes, episodes)
        table["number"] = np.arange(episodes)
        table["windows"] = table["frames"] = np.minimum(windows - table["number"] * EPISODE_WINDOWS, EPISODE_WINDOWS)
        table.tofile(stage.folder / "episodes.bin")

        files = {name: stage.checksum(name) for name in ("windows.bin", "text.bin", "episodes.bin")}
        for name in files:
            stage.publish(name, index_path(index.key, name))
        counts = {"episodes": episodes, "windows": windows, "frames": windows, "instructions": instructions}
        source = index.stored.model_copy(update={**counts, "index": index.stored.index | files})
        manifest = stored.manifest.model_copy(update={"sources": (source,)})
        for path in (version_path(1), MANIFEST):
            stage.publish_manifest(path, "shards", manifest.model_dump())


def _write_records(url: str, inputs: Inputs, texts: int) -> None:
    sizes = inputs.model_dump(include={"action_dim", "state_dim"})
    tiles = (True,) * len(inputs.tiles)
    source = shards.Source(name="made-up", fingerprint="", tiles=tiles, window_parts=PARTS, text_parts=1, **sizes)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    shards.claim(url, {})
    with shards.TextWriter(url, source, 0) as text:
        for number in range(texts):
            text.add(f"instruction {number}", random(min(PROMPT_TOKENS, inputs.text_len), inputs.text_dim).bfloat16())
        publish = text.close()
        publish()
    for number in range(PARTS):
        with shards.WindowWriter(url, source, number) as part:
            actions = random(PART_WINDOWS + inputs.horizon, inputs.action_dim)
            state = random(PART_WINDOWS, inputs.state_dim)
            part.begin(shards.EpisodeRecord(number, str(number), "task"), PART_WINDOWS, actions.numpy(), state.numpy())
            for frame in range(PART_WINDOWS):
                tensors = {
                    "latents": random(LATENT_CHANNELS, inputs.latent_frames, *inputs.latent_size).bfloat16(),
                    "frame_is_pad": torch.zeros(inputs.video_frames, dtype=torch.bool),
                    "actions": actions[frame : frame + inputs.horizon],
                    "action_is_pad": torch.zeros(inputs.horizon, dtype=torch.bool),
                    "state": state[frame],
                }
                part.add(frame, "instruction 0", 0, tensors)
            publish = part.close()
            publish()
    shards.commit(url, inputs, [source])
