"""Refuses training settings that could have no effect on a run's data, or that would feed a run its own weights."""

from wamkit.checkpoints.store import CHECKPOINTS, MILESTONES
from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.pipeline.data.dataset import TrainingData


def check_controls(settings: Settings, dataset: TrainingData) -> None:
    """Raises a UserError if `settings` ask for something that a run on `dataset` cannot do."""
    horizon = dataset.sets[0].manifest.inputs.horizon
    if settings.model.max_delay >= horizon:
        raise UserError(
            f"model.max_delay={settings.model.max_delay} leaves nothing to predict in a chunk of {horizon} actions; "
            f"a robot that never pauses can use at most {horizon // 2}"
        )
    if not dataset.robots:
        _check_video_alone(settings)
    elif settings.model.freeze_video and not all(pool.has_actions for pool in dataset.training):
        remedy = "use data.held_out for data.video_only, and " if settings.data.video_only else ""
        raise UserError(
            "under model.freeze_video, samples without actions would take time and teach nothing; "
            f"{remedy}give data.video_share=0"
        )


def _check_video_alone(settings: Settings) -> None:
    model = settings.model
    train = settings.train
    if model.freeze_video or not model.row.video_weight:
        cause = "model.freeze_video" if model.freeze_video else "model.video_weight=0"
        raise UserError(f"this run has video and no actions, so {cause} leaves nothing to train; leave it out")
    void = {
        "model.future": model.future != "noise",
        "model.max_delay": model.max_delay > 0,
        "train.action_lr": train.action_lr is not None,
        "train.action_draws": train.action_draws > 1,
    }
    for key, is_void in void.items():
        if is_void:
            raise UserError(f"{key} would have no effect, since this run has video and no actions; leave it out")


def refuse_own_weights(init: str | None, run_dir: str) -> None:
    """Raises a UserError if `model.init` is the run in `run_dir`, or one of its checkpoints or milestones."""
    if init is None:
        return
    source = storage.resolved(init)
    home = storage.resolved(run_dir)
    if source == home or source.startswith((f"{home}/{CHECKPOINTS}/", f"{home}/{MILESTONES}/")):
        raise UserError(
            f"model.init={init} belongs to the run in run.dir itself. To go on with that run, leave model.init as it "
            "began; to start a new run from its weights, choose another run.dir"
        )
