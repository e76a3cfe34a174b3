"""Writes a synthetic shard set of any size: a few random records, and an index that names them many times."""

import math
from contextlib import closing

import numpy as np
import torch

from wamkit.configs.spec import LATENT_CHANNELS, Inputs
from wamkit.configs.system import storage
from wamkit.data_prep import shards
from wamkit.data_prep.shards.layout import MANIFEST, ROBOTS, index_path, version_path
from wamkit.data_prep.shards.staging import StagingArea
from wamkit.pipeline.model.synthetic import PROMPT_TOKENS

# Only this much is really stored, by all robots together. At LIBERO's sizes, it is 120 MB of windows and 80 MB of text.
PARTS = 8
STORED_WINDOWS = 2048
STORED_TEXTS = 256
EPISODE_WINDOWS = 256


def make_shards(url: str, inputs: Inputs, windows: int, instructions: int, robots: int = 1) -> None:
    """Writes shards to `url`, whose `windows` and `instructions` are divided among `robots` of several sizes."""
    for robot in range(robots):
        name = f"made-up-{robot}"
        sizes = {key: getattr(inputs, key) + robot % 8 for key in ("action_dim", "state_dim")}
        own_inputs = inputs.model_copy(update=sizes)
        own_url = storage.join(url, ROBOTS, name) if robot else url
        own_instructions = math.ceil(instructions / robots)
        _write_records(own_url, name, own_inputs, min(own_instructions, math.ceil(STORED_TEXTS / robots)), robots)
        _stretch_index(own_url, len(range(robot, windows, robots)), own_instructions)


def _stretch_index(url: str, windows: int, instructions: int) -> None:
    """Makes the index at `url` name `windows` windows. Window i has instruction i modulo `instructions`."""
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


def _write_records(url: str, name: str, inputs: Inputs, texts: int, robots: int) -> None:
    """Writes a shard set with one robot's share of the stored records."""
    parts = math.ceil(PARTS / robots)
    part_windows = max(2, STORED_WINDOWS // (parts * robots))
    source = shards.Source(
        name=name,
        fingerprint="",
        tiles=(True,) * len(inputs.tiles),
        window_parts=parts,
        text_parts=1,
        details={"robot": name},
        **inputs.model_dump(include={"action_dim", "state_dim"}),
    )
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    shards.claim(url, {})
    with shards.TextWriter(url, source, 0) as text:
        for number in range(texts):
            text.add(f"instruction {number}", random(min(PROMPT_TOKENS, inputs.text_len), inputs.text_dim).bfloat16())
        publish = text.close()
        publish()
    for number in range(parts):
        with shards.WindowWriter(url, source, number) as part:
            actions = random(part_windows + inputs.horizon, inputs.action_dim)
            state = random(part_windows, inputs.state_dim)
            part.begin(shards.EpisodeRecord(number, str(number), "task"), part_windows, actions.numpy(), state.numpy())
            for frame in range(part_windows):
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
