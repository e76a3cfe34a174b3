"""A blob must move to one of 400 places. Each has an arbitrary name, so only its own episodes tell where it is."""

from itertools import product

import numpy as np

from wamkit import Benchmark, Scene, Simulator

SIZE = 64  # pixels
SPEED = 0.3  # of the picture's side, in a step at full action
RADIUS = 0.05  # The blob must end this near its place.

# With only a few dozen names, the action expert would learn them by heart, and never read the video expert.
_NAMES = ["".join(letters) for letters in product("bdfgklmnps", "aeiou", "bdklmnpt")]
PLACES = dict(zip(_NAMES, np.random.default_rng(0).uniform(0.15, 0.85, (len(_NAMES), 2)), strict=True))
VIDEO_ONLY = _NAMES[::10]


class Places(Simulator):
    max_steps = 32

    def __init__(self, seed):
        self.seed = seed

    def start(self, episode):
        self.instruction = episode.scene.task
        self.goal = PLACES[episode.scene.task]
        self.position = episode.random(self.seed, "start").uniform(0.1, 0.9, 2)
        self.steps = 0

    def observe(self):
        rows, columns = np.indices((SIZE, SIZE)) / SIZE - self.position[:, None, None]
        blob = 255 * np.exp(-(rows**2 + columns**2) / (2 * 0.08**2))
        return {"top": np.dstack([blob] * 3).astype(np.uint8)}, None

    def advance(self, action, render):
        self.position = (self.position + SPEED * action.clip(-1, 1)).clip(0, 1)
        self.steps += 1
        # Only the end counts, since a blob may cross the right place on its way to a wrong one.
        return self.steps == self.max_steps and np.linalg.norm(self.position - self.goal) < RADIUS


class PlacesBenchmark(Benchmark):
    name = "places"
    action_dim = 2

    def scenes(self):
        return [Scene(name, "video-only" if name in VIDEO_ONLY else "with-actions") for name in PLACES]

    def open(self, scene):
        return Places(self.settings.seed)
