"""The reader of docs/extending/readers.md, as another package would write it."""

import numpy as np

from wamkit import EpisodeRows, SourceEpisode, SourceReader


class NpzReader(SourceReader):
    cameras = ("front",)
    fps = 10

    @classmethod
    def find_datasets(cls, folder):
        return [folder.only(lambda path: path.endswith(".npz"))]

    def episodes(self, cameras, fps):
        paths = sorted(self.folder.files)
        return [SourceEpisode(n, path, len(self.load(path, "actions")), (path,)) for n, path in enumerate(paths)]

    def rows(self, episode):
        text = str(self.load(episode.name, "instruction"))
        actions = self.load(episode.name, "actions")
        states = self.load(episode.name, "states")
        return EpisodeRows(text, [text] * episode.length, actions, states)

    def frames(self, camera, request):
        yield from self.load(request.episode.name, "images")[request.wanted]

    def load(self, path, key):
        with self.folder.open(path) as file, np.load(file) as arrays:
            return arrays[key]


class Rival(NpzReader):
    pass
