"""The data of a run: one version of each of its shard sets, split into roles and mixed."""

from functools import cached_property
from itertools import compress

import numpy as np

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.model import Architecture
from wamkit.configs.spec import ModelSpec, RobotSpec, Scaling
from wamkit.data_prep.shards.layout import digest
from wamkit.pipeline.data.filters import filter_episodes
from wamkit.pipeline.data.history import episode_identities, lasting_validation, warn_of_renumbered
from wamkit.pipeline.data.names import check_settings, is_video_alone, name_meanings, name_sources
from wamkit.pipeline.data.order import EpisodePool
from wamkit.pipeline.data.pools import count_samples, make_pool, mix_video, weighted
from wamkit.pipeline.data.robots import RobotShards, check_same_units, group_robots, shared_canvas
from wamkit.pipeline.data.sets import DataVersion, open_sets, preload, version_of
from wamkit.pipeline.data.splits import Role, assign_roles
from wamkit.pipeline.data.statistics import choose_scalings, describe_scaling

NO_VALUES = {"action_dim": 0, "state_dim": 0, "action_names": (), "state_names": ()}


class TrainingData:
    """Decides which episodes of the shard sets a run trains and validates on, and how often each comes.

    It reads only the manifests and the episode tables, so it is cheap to make one in order to check settings.
    Sources are numbered through all sets, and robots by their position in `robots`.

    Args:
        settings: The `data` settings.
        seed: Draws the splits, unless `data.split_seed` is set.
        version: For a run that has begun, the `version` that it began on.
        fingerprint: For a run that has begun, the `fingerprint` that it began with.

    Attributes:
        sets: The shard sets.
        version: The version of the one set, or of each of several.
        robots: The names of the robots whose actions are trained on. Video alone has none.
        robot_of: The robot of each source that belongs to one of those.
        training: The pools of demos and of video that are trained on.
        validation: The pools of held-out episodes, of which there may be none.
        epoch_size: The number of samples in an epoch.
        fingerprint: A digest of the shards' content, the splits and the mix.

    Raises:
        UserError: The settings do not suit the shards.
    """

    def __init__(
        self, settings: DataSettings, seed: int, version: DataVersion | None = None, fingerprint: str | None = None
    ) -> None:
        self.settings = settings
        self.sets = open_sets(settings, version)
        self.version = version_of(self.sets)
        self._indexes = [index for shards in self.sets for index in shards.indexes]
        preload(self._indexes, ["episodes", "lists"])
        self._all_robots = group_robots(self.sets)
        self._meanings = name_meanings(self._all_robots)
        self._by_source = name_sources(settings, self._all_robots, self._meanings)
        self._video_alone = is_video_alone(settings, self._all_robots)
        self._filtered = filter_episodes(self._indexes, settings)

        split_seed = seed if settings.split_seed is None else settings.split_seed
        self._split(split_seed)
        if fingerprint not in (None, self.fingerprint):  # The run may be of format 1, which split in another way.
            self._split(split_seed, format_1=True)
        check_settings(settings, self._robots)
        if version is None and fingerprint is None:  # A run that has begun can no longer change these settings.
            self._refuse_unused_settings()
            for robot in self._all_robots:
                check_same_units(robot)
            for shards in self.sets:
                warn_of_renumbered(shards, settings.exclude_episodes)

    def spec(self, architecture: Architecture, measure: bool = True) -> ModelSpec:
        """Returns the spec of a new run's model. Without `measure`, it has only the sizes, and no statistics."""
        sources = {pool.source for pool in self.training + self.validation}
        used = [robot for robot in self._all_robots if sources.intersection(robot.sources)]
        canvas = shared_canvas(used)
        if not self._robots:
            inputs = used[0].manifest.inputs.model_copy(update=NO_VALUES | {"canvas": canvas})
            return ModelSpec.unscaled(architecture, inputs)
        robots = []
        for number, robot in enumerate(self._robots):
            inputs = robot.manifest.inputs.model_copy(update={"canvas": canvas})
            scaling = self.scaling(number) if measure else ModelSpec.unscaled(architecture, inputs).scaling
            robots.append(RobotSpec(name=robot.name, inputs=inputs, scaling=scaling))
        return ModelSpec.of_robots(architecture, robots)

    def scaling(self, robot: int = 0) -> Scaling:
        """Returns the statistics that a new run normalises that `robot` with. A run that has begun keeps its own."""
        return self._scalings[robot]

    def validation_pools(self, robot: int | None = None) -> list[EpisodePool]:
        """Returns the held-out pools of that `robot`, or of all. If it has none, they are its clean training demos."""

        def of_robot(pools: list[EpisodePool]) -> list[EpisodePool]:
            return [pool for pool in pools if robot in (None, self.robot_of.get(pool.source, 0))]

        return of_robot(self.validation) or of_robot(self._seen)

    def holds_out(self, robot: int | None = None) -> bool:
        """Returns whether the `validation_pools` of that `robot` are held out from training."""
        return any(robot in (None, self.robot_of.get(pool.source, 0)) for pool in self.validation)

    def validation_size(self, robot: int | None = None) -> int:
        """Returns the number of samples in the `validation_pools` of that `robot`."""
        return count_samples(self.validation_pools(robot))

    def episodes_with(self, role: Role) -> set[bytes]:
        """Returns the episodes that have that `role`, in a form that another shard set's can be compared with."""
        sources = zip(self._indexes, self._roles, strict=True)
        return {each for index, roles in sources for each in compress(episode_identities(index), roles == role)}

    def describe(self) -> str:
        """Returns a summary of the mix, the splits and the normalising, which training prints when it starts."""
        origin = f"version {self.version} of the shards" if len(self.sets) == 1 else f"{len(self.sets)} shard sets"
        lines = [f"{self.epoch_size:,} samples an epoch, from {origin}:"]
        lines += [f"  {self._share([pool])}  {self._describe_training(pool)}" for pool in self.training]
        lines += [f"  validation: {self._describe_pool(pool)}" for pool in self.validation]
        if self.settings.validation_share and not self.validation:
            lines.append("  validation: none, since no demo can be spared")
        lines += [f"  {note}" for note in self._filtered.notes]
        used = sum(pool.episodes for pool in self.training + self.validation)
        if unused := sum(map(np.size, self._roles)) - used:
            lines.append(f"  left out: {unused:,} episodes")
        for number, robot in enumerate(self._robots):
            indent = "  "
            if len(self.sets) > 1:
                lines.append(f"  {self._describe_robot(number)}")
                indent = "    "
            lines += [indent + line for line in describe_scaling(robot, self._roles_of(robot), self.scaling(number))]
        return "\n".join(lines)

    def _share(self, pools: list[EpisodePool]) -> str:
        return f"{count_samples(pools) / self.epoch_size:6.1%}"

    def _describe_training(self, pool: EpisodePool) -> str:
        repeats = "" if pool.quota == pool.windows else f", each {pool.quota / pool.windows:.3g} times an epoch"
        return f"{'demos' if pool.has_actions else 'video'} of {self._describe_pool(pool)}{repeats}"

    def _describe_pool(self, pool: EpisodePool) -> str:
        return f"{self._indexes[pool.source].source.name}: {pool.episodes:,} episodes, {pool.windows:,} windows"

    def _describe_robot(self, number: int) -> str:
        robot = self._robots[number]
        inputs = robot.manifest.inputs
        share = self._share([pool for pool in self.training if self.robot_of.get(pool.source) == number]).strip()
        sizes = f"{inputs.action_dim} action and {inputs.state_dim} state values, {inputs.fps:g} frames a second"
        spared = "" if self.holds_out(number) or not self.validation else "; no demo can be spared for validation"
        sources = format_list(list(robot.recorded.values()))
        return f"robot {robot.name}: {share} of the samples, from {sources}; {sizes}{spared}"

    @cached_property
    def _scalings(self) -> list[Scaling]:
        return choose_scalings([(robot, self._roles_of(robot)) for robot in self._robots], self.settings)

    def _roles_of(self, robot: RobotShards) -> list[np.ndarray]:
        return [self._roles[source] for source in robot.sources]

    def _split(self, seed: int, format_1: bool = False) -> None:
        """Gives each episode its role, and sets the pools, the robots and the fingerprint that follow from those."""
        roles: dict[int, np.ndarray] = {}
        for robot in self._all_robots:
            excluded = [self._filtered.excluded[source] for source in robot.sources]
            held_out = lasting_validation(robot, self._by_source, seed, self._video_alone)
            drawn = assign_roles(
                robot.indexes,
                self._by_source,
                seed,
                format_1=format_1,
                video_alone=self._video_alone,
                excluded=excluded,
                validation=held_out,
            )
            roles.update(zip(robot.sources, drawn, strict=True))
        self._roles = [roles[source] for source in sorted(roles)]

        demos = self._training_pools(Role.DEMO)
        video = self._training_pools(Role.VIDEO)
        if not (video if self._video_alone else demos):
            self._refuse_empty_run()
        self.training = demos + (mix_video(video, count_samples(demos), self.settings.video_share) if demos else video)
        self.validation = self._pools(Role.VALIDATION, clean=True)
        self._seen = self._pools(Role.DEMO if demos else Role.VIDEO, clean=True)
        self.epoch_size = count_samples(self.training)

        with_demos = {pool.source for pool in demos}
        self._robots = [robot for robot in self._all_robots if with_demos.intersection(robot.sources)]
        self.robots = tuple(robot.name for robot in self._robots)
        self.robot_of = {source: number for number, robot in enumerate(self._robots) for source in robot.recorded}

        content = [(index.key, [file.crc for file in index.stored.index.values()]) for index in self._indexes]
        splits = [source_roles.tobytes().hex() for source_roles in self._roles]
        quotas = [pool.quota for pool in self.training]
        grouping = [sorted(self.robot_of.items())] if len(self.sets) > 1 else []
        self.fingerprint = digest([content, (splits, quotas), *grouping])

    def _pools(self, role: Role, clean: bool = False) -> list[EpisodePool]:
        """Returns a pool for each source that has episodes of that `role`. A `clean` one has no augmented window."""
        has_actions = role != Role.VIDEO and not self._video_alone
        return [
            make_pool(source, self._indexes[source], roles == role, self._filtered.spans[source], has_actions, clean)
            for source, roles in enumerate(self._roles)
            if (roles == role).any()
        ]

    def _training_pools(self, role: Role) -> list[EpisodePool]:
        weights = [self._by_source.weights.get(index.source.name, 1) for index in self._indexes]
        return [weighted(pool, weights[pool.source]) for pool in self._pools(role)]

    def _refuse_empty_run(self) -> None:
        keys = ("held_out", "exclude_episodes", "success_column", *(() if self._video_alone else ("video_only",)))
        causes = format_list([f"data.{key}" for key in keys if getattr(self.settings, key)])
        if self._video_alone:
            raise UserError(f"there are no windows to train on: none is left by {causes}")
        raise UserError(
            f"there are no windows with actions to train on: none is left by {causes}. "
            "To train on video alone, set data.video_only=all"
        )

    def _refuse_unused_settings(self) -> None:
        if self.settings.video_only and self.settings.video_share == 0:
            raise UserError("data.video_share=0 leaves out all of data.video_only; unset it, or use data.held_out")
        trained = {self._indexes[pool.source].source.name for pool in self.training}
        if unused := [name for name in self.settings.weights if trained.isdisjoint(self._meanings[name])]:
            raise UserError(f"data.weights names {format_list(unused)}, of which nothing is trained on; leave that out")
