"""Distils a model to one action step. It only completes the settings, and the usual trainer does the rest."""

from wamkit.configs.errors import UserError
from wamkit.configs.settings import Settings
from wamkit.configs.system import storage
from wamkit.configs.system.hub import hub_name
from wamkit.data_prep.encoders import TINY
from wamkit.launchers.workflows.arguments import Url, as_url, require_settings
from wamkit.launchers.workflows.training import TrainResult, train
from wamkit.pipeline.training.teacher import inherited_settings, open_teacher, required_settings


def distill(teacher: Url, settings: Settings) -> TrainResult:
    """Trains a one-step student of `teacher`, or resumes that, as `wam distill` does before it exports.

    Args:
        teacher: A model folder, run, checkpoint or Hub name.
        settings: From `load_settings("distill")` or `"distill-tiny"`, with `data.shards` and `run.dir` set.

    Returns:
        The run's folder, which `export` takes, and the metrics of every step.

    Raises:
        UserError: The teacher cannot be distilled, or the settings or the shards do not suit it.
        Interrupted: Ctrl-C or a signal stopped the run, after it had saved a checkpoint.
    """
    return train(student_settings(as_url(teacher), require_settings(settings)))


def default_config(teacher: str) -> str:
    """Returns the preset with which `teacher` is distilled if the user names none."""
    return "distill-tiny" if open_teacher(teacher).spec.inputs.encoders.name == TINY else "distill"


def student_settings(teacher: str, settings: Settings) -> Settings:
    """Returns `settings` with all that `teacher` decides, and with its splits where the user has chosen no others.

    Raises:
        UserError: The teacher cannot be distilled, or the user chose a setting that it decides.
    """
    model = open_teacher(teacher)
    name = teacher if hub_name(teacher) else storage.absolute(teacher)
    required = required_settings(name, model.spec)
    for key in settings.chosen_keys:
        if key in required and settings.value_of(key) != required[key]:
            raise UserError(f"distilling {teacher} needs {key}={required[key]}; leave that setting out")
    return settings.replace(inherited_settings(model, settings) | required)
