"""Turns a run's checkpoint into a model folder. It needs no GPU and no process group."""

from functools import partial

from wamkit.checkpoints.card import card_files
from wamkit.checkpoints.folder import CONFIG, ModelFolder, Precision, checkpoint_model, read_model
from wamkit.checkpoints.folder_writer import check_target, write_model
from wamkit.checkpoints.metrics import read_metrics
from wamkit.checkpoints.store import Checkpoint, committed_steps, find_checkpoint
from wamkit.configs.errors import CorruptFile, UserError, format_list
from wamkit.configs.system import storage


def export_model(
    run: str, out: str, step: int | None = None, precision: Precision | None = None, robot: str | None = None
) -> None:
    """Writes a model folder.

    Args:
        run: A run's folder, one of its checkpoints, or a model folder to convert.
        out: A new or empty folder, or one that holds an earlier export of the same run.
        step: The step of the checkpoint to take. By default it is the last.
        precision: `fp32` or `bf16`. By default it is the precision of training.
        robot: The one robot to take, out of a model of several. By default the whole is taken.

    Raises:
        UserError: There is no such checkpoint, it is damaged, or `out` holds something else.
    """
    if storage.resolved(run) == storage.resolved(out):
        raise UserError(f"--out is {run} itself; give a new or empty folder")
    run_dir = None if storage.exists(storage.join(run, CONFIG)) else run
    try:
        model = find_model(run, step).for_robot(robot)
        origin = model.config.origin
        precision = precision or model.config.precision
        # Exporting a run again is how its model is brought up to date. A conversion has no such reason to replace one.
        old = None if run_dir else check_target(out, origin.id, robot=origin.robot)
        if old and (old.origin, old.precision) != (origin, precision):
            raise UserError(f"{out} holds another step or precision of this model; give a new or empty folder")
        metrics = read_metrics(model.checkpoint.run_dir) if model.checkpoint else []
        card = partial(card_files, metrics=[line for line in metrics if line["step"] <= origin.step])
        write_model(out, model.spec, origin, model.open_stored(), precision, card, run_dir)
    except CorruptFile as error:
        steps = committed_steps(run)
        if len(steps) < 2:
            raise
        raise UserError(
            f"{error}\n{run} has other checkpoints: give another --step ({format_list(steps)}), "
            "or run `wam train` again, which goes on from the last whole one"
        ) from None


def check_export(run_dir: str, checkpoint: Checkpoint | None, out: str) -> None:
    """Refuses, before training, an `out` that the export would refuse after it. `checkpoint` is the run's last."""
    run_id = checkpoint.manifest.run.found_in(run_dir).id if checkpoint else ""
    check_target(out, run_id, run_dir)


def find_model(url: str, step: int | None = None) -> ModelFolder:
    """Opens the run, checkpoint or model folder at `url`. For a run, `step` defaults to its last."""
    if not storage.exists(storage.join(url, CONFIG)):
        return checkpoint_model(find_checkpoint(url, step))
    model = read_model(url)
    if step not in (None, model.config.origin.step):
        raise UserError(f"{url} is a model folder, and only a run has other steps")
    return model
