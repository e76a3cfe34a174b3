"""The data of a run: one version of a shard set, split and mixed."""

from functools import cached_property

import numpy as np

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import Scaling
from wamkit.configs.system import storage
from wamkit.data_prep.shards import ShardSet
from wamkit.data_prep.shards.layout import digest
from wamkit.pipeline.data.order import Pool
from wamkit.pipeline.data.splits import Role, assign_roles
from wamkit.pipeline.data.statistics import choose_scaling, describe_scaling

MAX_VIDEO_SHARE = 0.5


class TrainingData:
    """Reads the manifest and the episode tables only, so it is cheap to build in order to check settings.

    A run that has begun gives the `version` of the shards and the `fingerprint` that it began with.
    """

    def __init__(
        self, settings: DataSettings, seed: int, version: int | None = None, fingerprint: str | None = None
    ) -> None:
        if settings.shards is None:
            raise UserError("give data.shards=URL, the output of `wam prepare`")
        self.settings, self.url = settings, storage.absolute(settings.shards)
        if settings.cache_gb and storage.is_local(self.url):
            raise UserError(f"data.cache_gb is for remote shards, and {self.url} is read in place; leave it out")
        self._shards = ShardSet(self.url, version)
        self._indexes = self._shards.indexes
        self.version, self.inputs = self._shards.manifest.version, self._shards.manifest.inputs
        seed = seed if settings.split_seed is None else settings.split_seed
        self._split(assign_roles(self._indexes, settings, seed))
        if fingerprint not in (None, self.fingerprint):
            self._split(assign_roles(self._indexes, settings, seed, format_1=True))
        if wrong := [value for value in settings.zero_pad_actions if value >= self.inputs.action_dim]:
            raise UserError(
                f"data.zero_pad_actions has {wrong[0]}, but actions have {self.inputs.action_dim} values, from 0"
            )
        if version is None and fingerprint is None:  # A run that has begun can no longer change these.
            self._refuse_idle_settings()

    def _split(self, roles: list[np.ndarray]) -> None:
        self._roles = roles
        if not (demos := self._pools(Role.DEMO)):
            cause = "data.held_out and data.video_only leave none" if self.inputs.action_dim else "prepare demos too"
            raise UserError(f"{self.url} has no windows with actions to train on: {cause}")
        video = _share(self._pools(Role.VIDEO), sum(pool.quota for pool in demos), self.settings.video_share)
        self.training = demos + video
        self.validation = self._pools(Role.VALIDATION)
        self.epoch_size = sum(pool.quota for pool in self.training)
        # With no episode held out, a run is still checked and drawn, on demos that it trains on.
        self.checked = self.validation or demos
        self.validation_size = sum(pool.quota for pool in self.checked)
        content = [(index.key, [file.crc for file in index.stored.index.values()]) for index in self._indexes]
        selection = [each.tobytes().hex() for each in roles], [pool.quota for pool in self.training]
        self.fingerprint = digest([content, selection])

    def _refuse_idle_settings(self) -> None:
        if self.settings.video_only and self.settings.video_share == 0:
            raise UserError("data.video_share=0 leaves out all of data.video_only; unset it, or use data.held_out")
        trained = {self._indexes[pool.source].source.name for pool in self.training}
        if idle := sorted(set(self.settings.weights) - trained):
            raise UserError(f"data.weights names {format_list(idle)}, of which nothing is trained on; leave that out")

    def scaling(self) -> Scaling:
        """For a new run. One that has begun keeps its own."""
        return self._scaling

    @cached_property
    def _scaling(self) -> Scaling:
        return choose_scaling(self._shards, self._roles, self.settings)

    def describe(self) -> str:
        lines = [f"{self.epoch_size:,} samples an epoch, from version {self.version} of the shards:"]
        for pool in self.training:
            kind = "demos" if pool.has_actions else "video"
            lines.append(f"  {pool.quota / self.epoch_size:6.1%}  {kind} of {self._counts(pool)}")
            if pool.quota != pool.size:
                lines[-1] += f", each {pool.quota / pool.size:.3g} times an epoch"
        lines += [f"  validation: {self._counts(pool)}" for pool in self.validation]
        if self.settings.validation_share and not self.validation:
            lines.append("  validation: none, since no demo can be spared")
        if unused := sum(map(np.size, self._roles)) - sum(len(pool.firsts) for pool in self.training + self.validation):
            lines.append(f"  left out: {unused:,} episodes")
        lines += [f"  {line}" for line in describe_scaling(self._shards, self._roles, self.scaling())]
        return "\n".join(lines)

    def _counts(self, pool: Pool) -> str:
        return f"{self._indexes[pool.source].source.name}: {len(pool.firsts):,} episodes, {pool.size:,} windows"

    def _pools(self, role: Role) -> list[Pool]:
        pools = []
        for source, (index, roles) in enumerate(zip(self._indexes, self._roles, strict=True)):
            if (chosen := roles == role).any():
                bounds = np.cumsum([0, *index.episodes["windows"][chosen]])
                weight = 1 if role == Role.VALIDATION else self.settings.weights.get(index.source.name, 1)
                quota = max(1, round(int(bounds[-1]) * weight))
                pools.append(Pool(source, role != Role.VIDEO, index.first_windows[chosen], bounds, quota))
        return pools


def _share(video: list[Pool], demo_samples: int, share: float | None) -> list[Pool]:
    """The video pools, thinned or repeated to make `share` of the samples. Hours of video must not drown the demos."""
    samples = sum(pool.quota for pool in video)
    if share is None:
        if samples <= MAX_VIDEO_SHARE * (samples + demo_samples):
            return video
        share = MAX_VIDEO_SHARE
    if share and not video:
        raise UserError(f"data.video_share={share}, but there is no video without actions; prepare some, or unset it")
    wanted = demo_samples * share / (1 - share)
    return [pool._replace(quota=max(1, round(wanted * pool.quota / samples))) for pool in video if share]
