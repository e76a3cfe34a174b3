"""What an episode is, and the interface of the simulator that plays it."""

import zlib
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np


class Scene(NamedTuple):
    """A task under one condition. Results are reported for each task and for each group.

    Both names go into file names, so they hold only letters, digits, `_`, `.`, `:` and `-`.

    Attributes:
        task: The task's name. `--tasks suite` chooses every task that is named `suite:SOMETHING`.
        group: The condition, such as a perturbation. `--groups` chooses among these.
    """

    task: str
    group: str = "default"


class Episode(NamedTuple):
    """One attempt at a scene. Trials are counted from 0."""

    scene: Scene
    trial: int

    @property
    def name(self) -> str:
        """The episode's name in messages: `TASK.GROUP.TRIAL`."""
        return f"{self.scene.task}.{self.scene.group}.{self.trial}"

    @property
    def file_name(self) -> str:
        """The name of the episode's files, without a suffix."""
        return self.name.replace(":", "-")

    def random(self, seed: int, use: str) -> np.random.Generator:
        """Returns a generator that depends only on this episode and the arguments.

        Drawing from it gives every model the same episodes, whatever ran before and with any number of workers.

        Args:
            seed: The evaluation's seed, which a benchmark has as `settings.seed`.
            use: Any word, such as "scene". Different words give independent generators.
        """
        return np.random.default_rng([seed, zlib.crc32(f"{self.name} {use}".encode())])


class Simulator(ABC):
    """Plays the episodes of one scene, one after another, in a worker process.

    States and actions are in the units of the training data.

    Attributes:
        instruction: What the policy is told to do. Set it on the class, or in `start` at the latest.
        max_steps: The number of steps after which an episode has failed. Set it in the same way.
    """

    instruction: str
    max_steps: int

    @abstractmethod
    def start(self, episode: Episode) -> None:
        """Resets the simulator to the start of `episode`, which must not depend on earlier episodes."""

    @abstractmethod
    def observe(self) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Returns what the policy sees. It is called after `start`, and after each step that had `render` set.

        Returns:
            Each camera's RGB frame by name, as uint8 [height, width, 3], and the robot's state as a vector. The state
            may be None for models that read none.
        """

    @abstractmethod
    def advance(self, action: np.ndarray, render: bool) -> bool:
        """Takes one step.

        Args:
            action: The policy's action, as float64 [action_dim].
            render: Whether `observe` may be called next. If not, the simulator can skip rendering.

        Returns:
            Whether the task has now succeeded, which ends the episode.
        """

    def close(self) -> None:  # noqa: B027 (most simulators have nothing to release)
        """Releases whatever the simulator holds."""
