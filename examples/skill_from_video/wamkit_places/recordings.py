"""Recordings as one .places.npz file for each episode. `python -m wamkit_places.recordings FOLDER` makes them."""

import argparse
from pathlib import Path

import numpy as np

from wamkit import Episode, EpisodeRows, Scene, SourceEpisode, SourceReader
from wamkit_places.simulator import PLACES, SPEED, VIDEO_ONLY, Places

SUFFIX = ".places.npz"
TRIALS = 6  # for each place
STEPS = 12  # in each recording


class PlacesReader(SourceReader):
    cameras = ("top",)
    fps = 10

    @classmethod
    def find_datasets(cls, folder):
        return [folder.only(lambda path: path.endswith(SUFFIX))]

    def episodes(self, cameras, fps):
        return [SourceEpisode(number, path, STEPS, (path,)) for number, path in enumerate(sorted(self.folder.files))]

    def rows(self, episode):
        with self.folder.open(episode.name) as file, np.load(file) as arrays:
            name = str(arrays["instruction"])
            # A source whose rows have no actions is action-free video.
            return EpisodeRows(name, [name] * STEPS, arrays.get("actions"))

    def frames(self, camera, request):
        with self.folder.open(request.episode.name) as file, np.load(file) as arrays:
            return arrays["images"][request.wanted]


def play(name, trial):
    """Returns the frames and the actions of an expert that goes to the place `name`."""
    simulator = Places(seed=1000)  # Evaluations have small seeds, and so other starts.
    simulator.start(Episode(Scene(name), trial))
    images, actions = [], []
    for _ in range(STEPS):
        images.append(simulator.observe()[0]["top"])
        actions.append(0.3 * (simulator.goal - simulator.position) / SPEED)
        simulator.advance(actions[-1], render=True)
    return images, actions


def record(out):
    """Writes demos to `out`/demos, and to `out`/video the places whose actions are thrown away."""
    for name in PLACES:
        folder = out / ("video" if name in VIDEO_ONLY else "demos")
        folder.mkdir(parents=True, exist_ok=True)
        for trial in range(TRIALS):
            images, actions = play(name, trial)
            kept = {} if name in VIDEO_ONLY else {"actions": actions}
            np.savez_compressed(folder / f"{name}-{trial}{SUFFIX}", instruction=name, images=images, **kept)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Records the demos and the video.")
    parser.add_argument("out", type=Path, help="the folder to write them to")
    record(parser.parse_args().out)
