"""A dot that must move to the corner that the instruction names."""

import numpy as np

from wamkit import Benchmark, Scene, Simulator

GOALS = {"left": (0.15, 0.15), "right": (0.15, 0.85)}
SIZE = 32  # pixels


class Reach(Simulator):
    max_steps = 80

    def __init__(self, seed):
        self.seed = seed

    def start(self, episode):
        self.instruction = f"go to the top {episode.scene.task} corner"
        self.goal = np.array(GOALS[episode.scene.task])
        self.position = episode.random(self.seed, "start").uniform(0.4, 0.9, 2)

    def observe(self):
        image = np.full((SIZE, SIZE, 3), 40, np.uint8)
        row, column = (self.position * (SIZE - 4)).astype(int)
        image[row : row + 4, column : column + 4] = 255
        return {"top": image}, self.position

    def advance(self, action, render):
        self.position = (self.position + 0.02 * action.clip(-1, 1)).clip(0, 1)
        return np.linalg.norm(self.position - self.goal) < 0.1


class ReachBenchmark(Benchmark):
    name = "reach"
    action_dim = 2

    def scenes(self):
        return [Scene(task) for task in GOALS]

    def open(self, scene):
        return Reach(self.settings.seed)
