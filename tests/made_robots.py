"""Shard sets of made-up robots of any size, written by the real writer."""

import numpy as np
import torch
from made_shards import INPUTS, write_text

from wamkit.configs.spec import Tile
from wamkit.data_prep import shards


def values_of(mark, episode, frames, size):
    """Every robot, episode, frame and value differs, and each robot has a range of its own."""
    return (100 * mark + episode + np.arange(frames)[:, None] * np.arange(1, size + 1) / 8).astype(np.float32)


def add_robot(
    url, name, mark, sizes=(3, 2), image=(32, 64), episodes=(("pick", 4),) * 4, details=None, first=0, **inputs
):
    """Commits a source with action and state `sizes`. Its latents begin with (mark, episode, frame, copy)."""
    url = str(url)
    dims = {"action_dim": sizes[0], "state_dim": sizes[1]}
    tiles = (Tile(camera="front", height=image[0], width=image[1]),)
    inputs = INPUTS.model_copy(update={**dims, "tiles": tiles, **inputs})
    parts = {"window_parts": 1, "text_parts": 1}
    source = shards.Source(
        name=name, fingerprint=f"{first} {episodes}", tiles=(True,), details=details or {}, **dims, **parts
    )
    tasks = list(dict.fromkeys(task for task, _ in episodes))
    shards.claim(url, {})
    write_text(url, source, tasks, mark)
    with shards.WindowWriter(url, source, 0) as part:
        for number, (task, frames) in enumerate(episodes):
            actions, states = (values_of(mark, first + number, frames, size) if size else None for size in sizes)
            part.begin(shards.EpisodeRecord(number, str(number), task), frames, actions, states)
            for frame in range(0, frames, source.stride):
                steps = frame + np.arange(inputs.horizon)
                tensors = {"frame_is_pad": torch.zeros(inputs.video_frames, dtype=torch.bool)}
                if sizes[0]:
                    tensors["actions"] = torch.from_numpy(actions[steps.clip(max=frames - 1)])
                    tensors["action_is_pad"] = torch.from_numpy(steps >= frames)
                if sizes[1]:
                    tensors["state"] = torch.from_numpy(states[frame])
                for copy in range(source.copies):
                    latents = torch.ones(48, inputs.latent_frames, *inputs.latent_size, dtype=torch.bfloat16)
                    latents[:4] = torch.tensor([mark, first + number, frame, copy])[:, None, None, None]
                    part.add(frame, task, tasks.index(task), tensors | {"latents": latents})
        part.close()()
    shards.commit(url, inputs, [source])
    return source
