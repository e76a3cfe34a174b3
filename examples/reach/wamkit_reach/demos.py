"""Demos as one .reach.npz file for each episode. `python -m wamkit_reach.demos FOLDER` records some."""

import sys
from pathlib import Path

import numpy as np

from wamkit import Episode, EpisodeRows, Scene, SourceEpisode, SourceReader
from wamkit_reach.simulator import GOALS, Reach


class NpzReader(SourceReader):
    cameras = ("top",)
    fps = 10

    @classmethod
    def find_datasets(cls, folder):
        return [folder.only(lambda path: path.endswith(".reach.npz"))]

    def episodes(self, cameras, fps):
        paths = enumerate(sorted(self.folder.files))
        return [SourceEpisode(number, path, len(self._read(path, "actions")), (path,)) for number, path in paths]

    def rows(self, episode):
        text = str(self._read(episode.name, "instruction"))
        actions = self._read(episode.name, "actions")
        return EpisodeRows(text, [text] * episode.length, actions, self._read(episode.name, "states"))

    def frames(self, camera, request):
        return self._read(request.episode.name, "images")[request.wanted]

    def _read(self, path, key):
        with self.folder.open(path) as file:  # It may lie on disk or on S3.
            return np.load(file)[key]


def record(folder, episode):
    simulator = Reach(seed=1000)  # An evaluation has the seed 0, and so other starts.
    simulator.start(episode)
    rows = []
    for _ in range(simulator.max_steps):
        images, state = simulator.observe()
        action = (5 * (simulator.goal - state)).clip(-1, 1)
        rows.append((images["top"], state, action))
        if simulator.advance(action, render=True):
            break
    arrays = dict(zip(("images", "states", "actions"), zip(*rows, strict=True), strict=True))
    np.savez(folder / f"{episode.name}.reach.npz", instruction=simulator.instruction, **arrays)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for task in GOALS:
        for trial in range(20):
            record(out, Episode(Scene(task), trial))
