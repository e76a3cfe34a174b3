"""Finds, reads and commits a run's checkpoints. Each weight is stored whole, so any number of ranks can resume.

A milestone is a checkpoint of the weights alone. Milestones have a folder of their own, where no resume looks.
"""

import hashlib
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pydantic import field_validator
from torch import Tensor

from wamkit.checkpoints.adapter import FrozenBase, MergedWeights, StoredTeacher
from wamkit.checkpoints.metrics import read_metrics
from wamkit.checkpoints.tensors import TensorFiles
from wamkit.configs.base import Frozen, StoredRecord
from wamkit.configs.errors import CorruptFile, UserError, format_list
from wamkit.configs.load import validate
from wamkit.configs.spec import ModelSpec
from wamkit.configs.stored import upgrade_settings
from wamkit.configs.system import storage

log = logging.getLogger(__name__)


VERSION = 2
MANIFEST = "manifest.json"
RUN = "run.json"
CHECKPOINTS = "checkpoints"
MILESTONES = "milestones"
# The float32 master weights and Adam's two moments, each in files of its own under the weights' names.
KINDS = ("weights", "exp_avg", "exp_avg_sq")
AVERAGE = "average"  # A distillation also stores the moving average of its weights, which is its model.


class Run(StoredRecord):
    """What defines a run: its settings, model and data. It is stored in `run.json` and in each checkpoint."""

    OPTIONAL = ("first_steps", "robot", "init_checkpoint", "teacher")

    id: str
    settings: dict[str, dict[str, Any]]  # as plain data, so that a later release reads it whatever it renames
    spec: ModelSpec
    data_version: int | dict[str, int]  # of the shard set, or of each of several
    data_fingerprint: str
    data_summary: str
    steps: int
    adapter: FrozenBase | None = None  # of a run with frozen weights
    first_steps: int | None = None  # the length that it began with, if that has changed
    robot: str | None = None  # the name of its robot, if `spec` has only one and `model.init` may know it
    init_checkpoint: str | None = None  # if `model.init` is a run, the checkpoint that stood for it
    home: str | None = None  # the folder that `id` belongs to; format 1 does not say
    teacher: StoredTeacher | None = None  # of a distillation

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of tensors in each checkpoint. The first is the model's, which is all that a milestone holds."""
        return (AVERAGE, *KINDS) if self.teacher else KINDS

    @field_validator("settings")
    @classmethod
    def _upgrade_keys(cls, settings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        return upgrade_settings(settings)

    def found_in(self, run_dir: str) -> Self:
        """Returns the run as it is in `run_dir`. A copy in another folder gets a new id, since it can diverge."""
        here = storage.resolved(run_dir)
        is_home = here == (self.home or storage.resolved(self.settings["run"]["dir"] or run_dir))
        new_id = f"{run_family(self.id)}-{hashlib.sha256(here.encode()).hexdigest()[:6]}"
        return self.model_copy(update={"id": self.id if is_home else new_id, "home": here})


class RunFile(Run):
    """The content of `run.json`."""

    saved_step: int | None = None  # the last that was committed; format 1 does not say


def run_family(run_id: str) -> str:
    """Returns the part of `run_id` that a run shares with its copies."""
    return run_id.partition("-")[0]


class Progress(Frozen):
    """How far a run has come."""

    step: int = 0
    samples: int = 0  # the loader's whole state
    updates: int = 0  # Adam's own count, which leaves out skipped steps


class CheckpointManifest(Frozen):
    """The content of a checkpoint's `manifest.json`, which is written last and so commits the checkpoint."""

    run: Run
    progress: Progress
    files: dict[str, list[str]]  # for each of the run's `kinds`, or in a milestone for the first


class Checkpoint(NamedTuple):
    """A committed checkpoint, and the folder that holds it."""

    url: str
    manifest: CheckpointManifest

    def tensors(self, kind: str = "weights") -> TensorFiles:
        """Opens the tensors of one of the run's `kinds`."""
        if kind not in self.manifest.files:
            raise CorruptFile(f"{self.url} is a milestone, and has no optimizer state to resume from")
        return TensorFiles(storage.join(self.url, name) for name in self.manifest.files[kind])

    @property
    def run_dir(self) -> str:
        """The folder of the run that holds this checkpoint."""
        return storage.absolute(self.url).rsplit("/", 2)[0]

    def model_weights(self) -> Mapping[str, Tensor]:
        """Opens the weights as a plain model has them. Frozen ones come from the base, with any adapters merged."""
        adapter = self.manifest.run.adapter
        trained = self.tensors(self.manifest.run.kinds[0])
        return MergedWeights(adapter, adapter.base(self.run_dir), trained) if adapter else trained


def checkpoint_url(run_dir: str, step: int, folder: str = CHECKPOINTS) -> str:
    """Returns the URL of the checkpoint of `step` in `run_dir`, or with the `folder` MILESTONES of its milestone."""
    return storage.join(run_dir, folder, f"step-{step:08d}")


def _listed_steps(run_dir: str, folder: str) -> list[int]:
    names = storage.list_names(storage.join(run_dir, folder))
    return sorted(int(name.removeprefix("step-")) for name in names if re.fullmatch(r"step-\d{8,}", name))


def begun_steps(run_dir: str, folder: str = CHECKPOINTS) -> list[int]:
    """Returns the sorted steps that have a checkpoint in that `folder` of `run_dir`, whether committed or not."""
    steps = _listed_steps(run_dir, folder)
    if storage.is_local(run_dir):
        return steps
    # Some S3 servers go on listing a folder whose files have all been removed.
    return [step for step in steps if storage.list_names(checkpoint_url(run_dir, step, folder))]


def committed_steps(run_dir: str, folder: str = CHECKPOINTS) -> list[int]:
    """Returns the sorted steps whose checkpoint in that `folder` of `run_dir` has a manifest."""
    steps = _listed_steps(run_dir, folder)
    return [step for step in steps if storage.exists(storage.join(checkpoint_url(run_dir, step, folder), MANIFEST))]


def saved_step(run_dir: str) -> int:
    """Returns the last step that the run is known to have committed, even if that checkpoint is gone, or else 0."""
    try:
        run = read_run(run_dir) if storage.exists(storage.join(run_dir, RUN)) else None
    except CorruptFile:
        run = None
    if run is None:
        return max(begun_steps(run_dir), default=0)
    if run.saved_step is not None:
        return run.saved_step
    # In format 1 only the metrics tell. A save is committed before the next begins, and the last step is always saved.
    reached = max((line["step"] for line in read_metrics(run_dir)), default=0)
    if reached >= run.steps and reached not in begun_steps(run_dir):
        return reached
    every = run.settings["checkpoint"]["every"]
    return max(0, reached // every - 1) * every if every else 0


def read_checkpoint(url: str) -> Checkpoint:
    """Reads the manifest of the checkpoint folder `url`."""
    file = storage.join(url, MANIFEST)
    return Checkpoint(url, _read(CheckpointManifest, file, "checkpoint"))


def latest_checkpoint(run_dir: str, before: int | None = None) -> Checkpoint | None:
    """Returns the last checkpoint in `run_dir` whose manifest can be read, or None if the run never had one.

    With `before`, only checkpoints of earlier steps count. Raises a UserError if the run had some and none is left.
    """
    saved = saved_step(run_dir)
    steps = committed_steps(run_dir)
    for step in reversed(steps):
        try:
            if before is None or step < before:
                return read_checkpoint(checkpoint_url(run_dir, step))
        except CorruptFile as error:
            log.warning("%s", error)
    if last := max([saved, *steps]):
        raise UserError(
            f"{run_dir} had a checkpoint of step {last}, and none that is whole is there now; "
            "restore its `checkpoints` folder, or choose another run.dir to train from the start"
        )
    return None


def find_checkpoint(url: str, step: int | None = None) -> Checkpoint:
    """Returns the checkpoint at `url`. Of a run, it returns the last, or the checkpoint or milestone of `step`."""
    if not storage.exists(url):
        raise UserError(f"{url} does not exist")
    if step is None and storage.exists(storage.join(url, MANIFEST)):
        return read_checkpoint(url)
    # In this order, a job that commits meanwhile cannot make its last checkpoint look lost.
    saved = saved_step(url)
    steps = committed_steps(url)
    milestones = [] if (step or saved) in steps else committed_steps(url, MILESTONES)
    if step is not None and step in milestones:
        return read_checkpoint(checkpoint_url(url, step, MILESTONES))
    if not steps:
        remedy = "give the run.dir of `wam train`"
        if milestones:
            remedy = f"name a milestone, such as {checkpoint_url(url, milestones[-1], MILESTONES)}"
        raise UserError(f"{url} has no committed checkpoint; {remedy}")
    if step is None and saved > steps[-1]:
        raise UserError(f"{url} has lost its checkpoint of step {saved}; restore it, or give --step {steps[-1]}")
    if step not in (None, *steps):
        raise UserError(f"{url} has no checkpoint of step {step}; it has {format_list(sorted({*steps, *milestones}))}")
    return read_checkpoint(checkpoint_url(url, steps[-1] if step is None else step))


def commit(run_dir: str, manifest: CheckpointManifest, folder: str = CHECKPOINTS) -> None:
    """Marks a checkpoint as complete by writing its `manifest`. Call it once every rank's files are stored."""
    url = storage.join(checkpoint_url(run_dir, manifest.progress.step, folder), MANIFEST)
    storage.write_manifest(url, "checkpoint", VERSION, manifest.model_dump(mode="json"))
    if folder == CHECKPOINTS:
        write_run(run_dir, manifest.run, manifest.progress.step)


def write_run(run_dir: str, run: Run, saved_step: int = 0) -> None:
    """Writes `run.json`, which records `run` and the last step that was committed."""
    content = run.model_dump(mode="json") | {"saved_step": saved_step}
    storage.write_manifest(storage.join(run_dir, RUN), "run", VERSION, content)


def read_run(run_dir: str) -> RunFile:
    """Reads the `run.json` of `run_dir`."""
    return _read(RunFile, storage.join(run_dir, RUN), "run")


def _read[T: Frozen](kind: type[T], url: str, name: str) -> T:
    content = storage.read_manifest(url, name, VERSION)
    try:
        return validate(kind, content, url)
    except UserError as error:
        raise CorruptFile(str(error)) from None
