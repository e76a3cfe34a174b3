"""Small shard sets whose every value says where it came from, written by the real writer."""

import numpy as np
import torch

from wamkit.configs.spec import Encoders, Inputs, Tile
from wamkit.data_prep import shards

INPUTS = Inputs(
    tiles=(Tile(camera="front", height=32, width=32), Tile(camera="wrist", height=32, width=32, left=32)),
    fps=10,
    encoders=Encoders(name="tiny"),
    prompt="{task}",
    text_len=8,
    text_dim=4,
    action_dim=3,
    state_dim=2,
)


def actions_of(mark, episode, frames):
    return np.stack([np.full(frames, mark), np.full(frames, episode), np.arange(frames)], 1).astype(np.float32)


def window(mark, episode, frame, frames, actions=True, state=True):
    """Channels 0 to 2 of its latents, and its actions, are (mark, episode, frame); its state is (episode, frame)."""
    latents = torch.zeros(48, 3, 2, 4, dtype=torch.bfloat16)
    latents[:3] = torch.tensor([mark, episode, frame])[:, None, None, None]
    tensors = {"latents": latents, "frame_is_pad": frame + 4 * torch.arange(INPUTS.video_frames) >= frames}
    steps = frame + torch.arange(INPUTS.horizon)
    if actions:
        tensors["actions"] = torch.from_numpy(actions_of(mark, episode, frames))[steps.clamp(max=frames - 1)]
        tensors["action_is_pad"] = steps >= frames
    if state:
        tensors["state"] = torch.tensor([episode, frame], dtype=torch.float32)
    return tensors


def embedding(mark, number):
    return torch.full((1 + number % 3, 4), mark * 10 + number, dtype=torch.bfloat16)


def plan(name, window_parts, actions=True, state=True, tiles=(True, True)):
    sizes = {"action_dim": 3 * actions, "state_dim": 2 * state, "window_parts": window_parts, "text_parts": 1}
    return shards.Source(name=name, fingerprint=name, tiles=tiles, **sizes)


def write_text(url, source, instructions, mark=0):
    with shards.TextWriter(url, source, 0) as part:
        for number, instruction in enumerate(instructions):
            part.add(instruction, embedding(mark, number))
        part.close()()


def write_stretch(part, episode, frames, span=None, mark=0, text=0, actions=True, state=True):
    span = span or range(frames)
    values = actions_of(mark, episode.number, frames)[span.start : span.stop]
    part.begin(episode, len(span), values if actions else None, values[:, 1:] if state else None)
    for frame in span:
        part.add(frame, episode.task, text, window(mark, episode.number, frame, frames, actions, state))


def add_source(url, name, episodes, mark=0, actions=True, state=True, tiles=(True, True)):
    """Commits `episodes`, each a (task, frames), two to a part. An episode's instruction is its task."""
    url = str(url)
    source = plan(name, (len(episodes) + 1) // 2, actions, state, tiles)
    tasks = list(dict.fromkeys(task for task, _ in episodes))
    shards.claim(url, {"encoders": "tiny"})
    write_text(url, source, tasks, mark)
    for number in range(source.window_parts):
        with shards.WindowWriter(url, source, number) as part:
            for index, (task, frames) in list(enumerate(episodes))[2 * number : 2 * number + 2]:
                episode = shards.EpisodeRecord(index, f"episode {index}", task)
                write_stretch(part, episode, frames, None, mark, tasks.index(task), actions, state)
            part.close()()
    sizes = {"action_dim": source.action_dim, "state_dim": source.state_dim}
    return shards.commit(url, INPUTS.model_copy(update=sizes), [source])
