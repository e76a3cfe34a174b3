"""The base class of benchmarks. Choosing episodes imports no simulator; only `open` does, in a worker process."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any, ClassVar

from wamkit.configs.errors import UserError, suggest
from wamkit.configs.evaluation import EvalSettings
from wamkit.configs.extensions import ExtensionPoint
from wamkit.pipeline.evaluation.simulator import Episode as Episode
from wamkit.pipeline.evaluation.simulator import Scene as Scene
from wamkit.pipeline.evaluation.simulator import Simulator as Simulator
from wamkit.pipeline.inference.presets import load_preset, require_client_methods
from wamkit.pipeline.names import require_own_name

_BUILT_IN_NAMES = ("metaworld", "libero", "libero-plus", "robotwin")
_SCENE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,99}")


class Benchmark(ABC):
    """A set of simulated tasks for `wam eval`. A subclass sets `name` and `action_dim`, and defines two methods.

    A benchmark is pickled for the worker processes, so it should hold no simulator itself.

    Args:
        settings: The options of `wam eval`. They are kept as `self.settings`.

    Attributes:
        name: What results and model cards call the benchmark. It cannot be the name of a built-in one.
        action_dim: The number of values in an action.
        trials: The default of `--trials`, which is the number of episodes of each scene.
        max_trials: The largest `--trials` that is allowed, if there is a limit.
        max_episode_steps: The length of the longest episode. If it is set, a larger `--max-steps` is refused.
        default_tasks: The default of `--tasks`. If it is empty, all tasks are played.
        default_groups: The default of `--groups`, in the same way.
        packages: The installed packages whose versions can change a score. Results record those versions.
        install: What to tell a user who lacks one of `packages`. The default is to install it with pip.
        preset: The serve preset whose messages the policy is sent, by name or as `module:Name`.
        raw_actions: Whether the simulator takes the reply's `actions` as they were sent, without the preset's
            conversion back to the units of the training data.
        has_paper_protocol: Whether the benchmark implements `--protocol paper` and `paper-like`.

    Raises:
        UserError: An attribute is missing or wrong, a package is not installed, or the protocol is not implemented.
    """

    name: ClassVar[str]
    action_dim: ClassVar[int]
    trials: ClassVar[int] = 20
    max_trials: ClassVar[int | None] = None
    max_episode_steps: ClassVar[int | None] = None
    default_tasks: ClassVar[Sequence[str]] = ()
    default_groups: ClassVar[Sequence[str]] = ()
    packages: ClassVar[Sequence[str]] = ()
    install: ClassVar[str] = ""
    preset: ClassVar[str] = "plain"
    raw_actions: ClassVar[bool] = False
    has_paper_protocol: ClassVar[bool] = False

    def __init__(self, settings: EvalSettings) -> None:
        _check_attributes(type(self))
        if settings.follows_paper and not self.has_paper_protocol:
            raise UserError(f"the paper has no protocol for {self.name}; leave out --protocol")
        self.settings = settings
        self.preset_class = load_preset(self.preset, f"{type(self).__name__}.preset")
        require_client_methods(self.preset_class)
        try:
            self.versions = {name: version(name) for name in ("wamkit", "torch", "numpy", *self.packages)}
        except PackageNotFoundError as error:
            remedy = self.install or f"run: pip install {error.name}"
            raise UserError(f"{error.name} is not installed; {remedy}") from None

    @abstractmethod
    def scenes(self) -> list[Scene]:
        """Returns every scene of the benchmark, in the same order each time. It should start no simulator."""

    @abstractmethod
    def open(self, scene: Scene) -> Simulator:
        """Returns a new simulator for `scene`. It is called in a worker process."""

    def shares_simulator(self, first: Scene, second: Scene) -> bool:
        """Returns whether the simulator that was opened for `first` can also play the episodes of `second`."""
        return first == second

    def has_total(self, finished: set[Scene]) -> bool:
        """Returns whether one overall success rate may be reported when only the `finished` scenes have run."""
        return True

    @property
    def rules(self) -> dict[str, Any]:
        """Everything but the model that an outcome depends on. Episodes under different rules are never mixed."""
        return {"benchmark": self.name, **self.settings.rules, "versions": self.versions}

    def require_actions(self, size: int, owner: str) -> None:
        """Raises a `UserError` that names `owner`, such as "this model", unless its action `size` fits."""
        if size != self.action_dim:
            raise UserError(f"{self.name} takes {self.action_dim} action values, and {owner} has {size}")

    def episodes(self) -> list[Episode]:
        """Returns the episodes that the settings choose.

        Raises:
            UserError: The settings ask for tasks, groups, trials or steps that the benchmark does not have.
        """
        scenes = self.scenes()
        _check_scenes(self.name, scenes)
        trials = self.settings.trials or self.trials
        if self.max_trials and trials > self.max_trials:
            raise UserError(f"--trials {trials} is too many: {self.name} has {self.max_trials} for each task")
        steps = self.settings.max_steps
        if steps and self.max_episode_steps and steps > self.max_episode_steps:
            raise UserError(
                f"--max-steps {steps} cannot lengthen an episode: {self.name} ends at {self.max_episode_steps}"
            )
        return [Episode(scene, trial) for scene in self._choose_scenes(scenes) for trial in range(trials)]

    def _choose_scenes(self, scenes: list[Scene]) -> list[Scene]:
        known_tasks = [name for scene in scenes for name in _task_names(scene)]
        known_groups = [scene.group for scene in scenes]
        tasks = _choose_names("task", self.settings.tasks or self.default_tasks, known_tasks)
        groups = _choose_names("group", self.settings.groups or self.default_groups, known_groups)
        chosen = [scene for scene in scenes if scene.group in groups and tasks.intersection(_task_names(scene))]
        if not chosen:
            raise UserError("none of those --tasks is in those --groups; leave out one of the two options")
        played = {name for scene in chosen for name in _task_names(scene)}
        for task in self.settings.tasks:
            if task not in played and task != "all":
                raise UserError(f"the task {task} is in none of those --groups; add its group, or leave it out")
        return chosen


BENCHMARKS: ExtensionPoint[Benchmark] = ExtensionPoint("wamkit.benchmarks", Benchmark)


def _task_names(scene: Scene) -> tuple[str, str]:
    """A task such as libero_goal:3 also answers to the name of its suite."""
    return scene.task.partition(":")[0], scene.task


def _choose_names(kind: str, names: Sequence[str], known: Sequence[str]) -> set[str]:
    for name in names:
        if name != "all" and name not in known:
            raise UserError(f"unknown {kind} {name}; {suggest(name, known)}")
    return set(known if not names or "all" in names else names)


def _check_attributes(benchmark: type[Benchmark]) -> None:
    require_own_name(benchmark, _BUILT_IN_NAMES)
    for attribute in ("action_dim", "trials"):
        value = getattr(benchmark, attribute, None)
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{benchmark.__name__} must set `{attribute}` to a whole number from 1, not {value!r:.40}")
    for attribute in ("packages", "default_tasks", "default_groups"):
        value = getattr(benchmark, attribute)
        if isinstance(value, str):
            raise UserError(f"{benchmark.__name__}.{attribute} should be a list of names, as in [{value!r}]")


def _check_scenes(benchmark: str, scenes: object) -> None:
    """Each episode is stored in a file of its name, so an unsafe or repeated name would lose results."""
    if not (isinstance(scenes, list | tuple) and scenes and all(isinstance(scene, Scene) for scene in scenes)):
        raise UserError(f"scenes() of {benchmark} should return a list of wamkit.Scene, not {scenes!r:.80}")
    by_file: dict[str, Scene] = {}
    for scene in scenes:
        for kind, name in scene._asdict().items():
            if not (isinstance(name, str) and _SCENE_NAME.fullmatch(name)) or name == "all":
                raise UserError(
                    f"{benchmark} has the {kind} {name!r:.120}; a name goes into file names, so give it at most 100 "
                    "letters, digits, `_`, `.`, `:` and `-`, begin it with a letter or digit, and do not use `all`"
                )
        file = Episode(scene, 0).file_name.lower()  # Some file systems ignore case.
        if file in by_file:
            raise UserError(f"{benchmark} has {by_file[file]} and {scene}, which would share their files; rename one")
        by_file[file] = scene
