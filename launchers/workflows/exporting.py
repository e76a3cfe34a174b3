"""Writes a run's weights as a model folder, or in Fast-WAM's format."""

from typing import get_args

from wamkit.checkpoints.export import export_model, find_model
from wamkit.checkpoints.folder import Precision
from wamkit.checkpoints.formats.fastwam_export import export_fastwam
from wamkit.configs.errors import UserError
from wamkit.launchers.workflows.arguments import Url, as_url


def export(
    run: Url, out: Url, *, step: int | None = None, precision: Precision | None = None, robot: str | None = None
) -> str:
    """Writes a model folder from a checkpoint, as `wam export` does. It needs no GPU.

    Args:
        run: A run's folder, one of its checkpoints, or a model folder.
        out: A new or empty folder, or the last export of the same run.
        step: The checkpoint to take. The default is the last.
        precision: `fp32` or `bf16`. The default is that of training.
        robot: The one robot to take, out of a model of several. The default is the whole.

    Returns:
        `out`, which `Policy.from_pretrained` and `evaluate` take.

    Raises:
        UserError: The checkpoint is missing or damaged, or `out` holds something else.
        OSError: The disk or the object store failed.
    """
    if precision not in (None, *get_args(Precision)):
        raise UserError(f"precision={precision!r} is not fp32 or bf16")
    export_model(as_url(run), as_url(out), step, precision, robot)
    return as_url(out)


def export_pt(run: str, out: str, step: int | None, precision: Precision | None, robot: str | None) -> str:
    """Writes the same weights as `export` in Fast-WAM's `.pt` format, and returns advice on how to run them."""
    from wamkit.pipeline.data.normalization import quantiles_as_meanstd

    model = find_model(run, step).for_acting(robot)
    config = model.config
    spec = model.spec.model_copy(update={"scaling": quantiles_as_meanstd(model.spec.scaling)})
    return export_fastwam(out, spec, model.open_stored(), precision or config.precision, config.origin.step)
