"""Callbacks, which watch a run. docs/extending/callbacks.md shows how to write one."""

import logging
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from PIL.Image import Image

from wamkit.configs.extensions import ExtensionPoint
from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec

log = logging.getLogger(__name__)


class RunInfo(NamedTuple):
    """What a callback knows about its run."""

    settings: Settings
    spec: ModelSpec  # the architecture, the sizes and names of the inputs, and their statistics
    run_dir: str  # an absolute path or URL
    run_id: str  # the same in every job of the run
    resumed_step: int  # the step that this job goes on from; 0 in a new run
    total_steps: int


class Callback:
    """Watches a training run. Override the hooks that you need, and name the class in `train.callbacks`.

    Each job makes its callbacks on rank 0, with no arguments. The hooks run in the training thread, so all ranks wait
    for them. If a hook raises an exception, the run saves a checkpoint and stops with an error that names the callback.

    Attributes:
        run: The run's settings, folder and length. It is set before `on_start`.
    """

    run: RunInfo

    def on_start(self) -> None:
        """Runs before the first step of each job, whether the job begins the run or resumes it."""

    def on_step(self, step: int, metrics: dict[str, Any]) -> None:
        """Runs after each optimizer step.

        Args:
            step: The step's number, from 1. After a kill, the steps since the last checkpoint come again.
            metrics: The step's line of `metrics.jsonl`, without the validation figures.
        """

    def on_validation(self, step: int, metrics: dict[str, Any], picture: Image | None) -> None:
        """Runs after each validation.

        Args:
            step: The step whose weights were validated.
            metrics: The validation figures, such as `validation_loss` and `action_mse`.
            picture: One window's real frames above the imagined ones, or None if the VAE could not be run.
        """

    def on_checkpoint(self, step: int, url: str) -> None:
        """Runs once a checkpoint is committed. It is written in the background, so training may be further on.

        Args:
            step: The step whose weights the checkpoint holds.
            url: The checkpoint's folder. It is not pruned while this hook runs.
        """

    def on_end(self, step: int, finished: bool) -> None:
        """Runs when the job ends, also after a stop signal or an error.

        Args:
            step: The last step that was taken.
            finished: Whether the run has taken all of its steps and saved the result.
        """


CALLBACKS: ExtensionPoint[Callback] = ExtensionPoint("wamkit.callbacks", Callback)


class CallbackRunner:
    """Calls the hooks of several callbacks, and notes a failure instead of raising it.

    An exception on rank 0 alone would leave the other ranks waiting, and would lose the steps since the last
    checkpoint. So the trainer reads `failure`, and stops all ranks together.

    Args:
        classes: The callbacks by name, in the order in which to call them.
        run: What they are told about the run.

    Attributes:
        failure: A message about the first callback that raised an exception, or None.
    """

    def __init__(self, classes: dict[str, type[Callback]], run: RunInfo) -> None:
        self.failure: str | None = None
        self._callbacks: dict[str, Callback] = {}
        for name, cls in classes.items():
            self._guard(name, "__init__", partial(self._add, name, cls, run))

    def call(self, hook: str, *args: Any) -> None:
        """Calls the method named `hook` of every callback that has not failed. Each gets its own copy of `args`."""
        for name, callback in list(self._callbacks.items()):
            self._guard(name, hook, partial(getattr(callback, hook), *map(copy, args)))

    def _add(self, name: str, cls: type[Callback], run: RunInfo) -> None:
        callback = cls()
        callback.run = run
        self._callbacks[name] = callback

    def _guard(self, name: str, hook: str, work: Callable[[], None]) -> None:
        try:
            work()
        except (Exception, SystemExit) as error:
            log.exception("The callback %s failed, so the run stops.", name)
            self._callbacks.pop(name, None)
            self.failure = self.failure or f"the callback {name} failed in {hook} ({type(error).__name__}: {error})"
