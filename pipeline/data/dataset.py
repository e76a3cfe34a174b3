"""The data of a run: one version of a shard set, split into roles and mixed."""

from functools import cached_property

import numpy as np

from wamkit.configs.data import DataSettings
from wamkit.configs.errors import UserError, format_list
from wamkit.configs.spec import Scaling
from wamkit.configs.system import storage
from wamkit.data_prep.shards import ShardSet
from wamkit.data_prep.shards.layout import digest
from wamkit.pipeline.data.order import EpisodePool
from wamkit.pipeline.data.splits import Role, assign_roles
from wamkit.pipeline.data.statistics import choose_scaling, describe_scaling

MAX_VIDEO_SHARE = 0.5


class TrainingData:
    """Decides which episodes of a shard set a run trains and validates on, and how often each comes.

    It reads only the manifest and the episode tables, so it is cheap to make one in order to check settings.

    Args:
        settings: The `data` settings.
        seed: Draws the splits, unless `data.split_seed` is set.
        version: For a run that has begun, the version of the shards that it began on.
        fingerprint: For a run that has begun, the `fingerprint` that it began with.

    Attributes:
        training: The pools of demos and of video that are trained on.
        validation: The pools of held-out demos, of which there may be none.
        validation_or_demos: The pools that validation reads. If nothing is held out, they are the training demos.
        epoch_size: The number of samples in an epoch.
        validation_size: The number of samples in `validation_or_demos`.
        fingerprint: A digest of the shards' content, the splits and the mix.

    Raises:
        UserError: The settings do not suit the shards.
    """

    def __init__(
        self, settings: DataSettings, seed: int, version: int | None = None, fingerprint: str | None = None
    ) -> None:
        if settings.shards is None:
            raise UserError("give data.shards=URL, the output of `wam prepare`")
        self.settings = settings
        self.url = storage.absolute(settings.shards)
        if settings.cache_gb and storage.is_local(self.url):
            raise UserError(f"data.cache_gb is for remote shards, and {self.url} is read in place; leave it out")
        self._shards = ShardSet(self.url, version)
        self._indexes = self._shards.indexes
        self.version = self._shards.manifest.version
        self.inputs = self._shards.manifest.inputs

        split_seed = seed if settings.split_seed is None else settings.split_seed
        self._use_roles(assign_roles(self._indexes, settings, split_seed))
        if fingerprint not in (None, self.fingerprint):  # The run may be of format 1, which split in another way.
            self._use_roles(assign_roles(self._indexes, settings, split_seed, format_1=True))
        if wrong := [position for position in settings.zero_pad_actions if position >= self.inputs.action_dim]:
            raise UserError(
                f"data.zero_pad_actions has {wrong[0]}, but actions have {self.inputs.action_dim} values, from 0"
            )
        if version is None and fingerprint is None:  # A run that has begun can no longer change these settings.
            self._refuse_unused_settings()

    def scaling(self) -> Scaling:
        """Returns the statistics that a new run normalises with. A run that has begun keeps its own."""
        return self._scaling

    @cached_property
    def _scaling(self) -> Scaling:
        return choose_scaling(self._shards, self._roles, self.settings)

    def describe(self) -> str:
        """Returns a summary of the mix, the splits and the normalising, which training prints when it starts."""
        lines = [f"{self.epoch_size:,} samples an epoch, from version {self.version} of the shards:"]
        for pool in self.training:
            kind = "demos" if pool.has_actions else "video"
            lines.append(f"  {pool.quota / self.epoch_size:6.1%}  {kind} of {self._describe_pool(pool)}")
            if pool.quota != pool.windows:
                lines[-1] += f", each {pool.quota / pool.windows:.3g} times an epoch"
        lines += [f"  validation: {self._describe_pool(pool)}" for pool in self.validation]
        if self.settings.validation_share and not self.validation:
            lines.append("  validation: none, since no demo can be spared")
        used = sum(pool.episodes for pool in self.training + self.validation)
        if unused := sum(map(np.size, self._roles)) - used:
            lines.append(f"  left out: {unused:,} episodes")
        lines += [f"  {line}" for line in describe_scaling(self._shards, self._roles, self.scaling())]
        return "\n".join(lines)

    def _describe_pool(self, pool: EpisodePool) -> str:
        return f"{self._indexes[pool.source].source.name}: {pool.episodes:,} episodes, {pool.windows:,} windows"

    def _use_roles(self, roles: list[np.ndarray]) -> None:
        """Sets the pools, their sizes and the fingerprint from each episode's role."""
        self._roles = roles
        demos = self._pools(Role.DEMO)
        if not demos:
            cause = "data.held_out and data.video_only leave none" if self.inputs.action_dim else "prepare demos too"
            raise UserError(f"{self.url} has no windows with actions to train on: {cause}")
        video = _mix_video(self._pools(Role.VIDEO), sum(pool.quota for pool in demos), self.settings.video_share)
        self.training = demos + video
        self.validation = self._pools(Role.VALIDATION, clean=True)
        self.validation_or_demos = self.validation or self._pools(Role.DEMO, clean=True)
        self.epoch_size = sum(pool.quota for pool in self.training)
        self.validation_size = sum(pool.quota for pool in self.validation_or_demos)

        content = [(index.key, [file.crc for file in index.stored.index.values()]) for index in self._indexes]
        splits = [source_roles.tobytes().hex() for source_roles in roles]
        quotas = [pool.quota for pool in self.training]
        self.fingerprint = digest([content, (splits, quotas)])

    def _pools(self, role: Role, clean: bool = False) -> list[EpisodePool]:
        """Returns a pool for each source that has episodes of that `role`. A `clean` one has no augmented window."""
        pools = []
        for source, (index, roles) in enumerate(zip(self._indexes, self._roles, strict=True)):
            chosen = roles == role
            if chosen.any():
                step = index.source.copies * (index.source.clean_every if clean else 1)
                copies = 1 if clean else index.source.copies
                offsets = np.cumsum([0, *-(-index.episodes["windows"][chosen] // step)])
                weight = 1 if role == Role.VALIDATION else self.settings.weights.get(index.source.name, 1)
                quota = max(1, round(int(offsets[-1]) * weight))
                first_rows = index.first_windows[chosen]
                pools.append(EpisodePool(source, role != Role.VIDEO, first_rows, offsets, quota, step, copies))
        return pools

    def _refuse_unused_settings(self) -> None:
        if self.settings.video_only and self.settings.video_share == 0:
            raise UserError("data.video_share=0 leaves out all of data.video_only; unset it, or use data.held_out")
        trained = {self._indexes[pool.source].source.name for pool in self.training}
        if unused := sorted(set(self.settings.weights) - trained):
            raise UserError(f"data.weights names {format_list(unused)}, of which nothing is trained on; leave that out")


def _mix_video(video: list[EpisodePool], demo_samples: int, share: float | None) -> list[EpisodePool]:
    """Returns the `video` pools, thinned or repeated so that they make up `share` of an epoch's samples."""
    video_samples = sum(pool.quota for pool in video)
    if share is None:
        if video_samples <= MAX_VIDEO_SHARE * (video_samples + demo_samples):
            return video
        share = MAX_VIDEO_SHARE  # Hours of video must not drown the demos.
    if not share:
        return []
    if not video:
        raise UserError(f"data.video_share={share}, but there is no video without actions; prepare some, or unset it")
    wanted = demo_samples * share / (1 - share)
    return [pool._replace(quota=max(1, round(wanted * pool.quota / video_samples))) for pool in video]
