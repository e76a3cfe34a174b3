"""Checks the model on held-out episodes: its loss on fixed noise, its actions' error, and its imagined future."""

import logging
from contextlib import nullcontext
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from wamkit.configs.settings import Settings
from wamkit.configs.spec import ModelSpec, Scaling
from wamkit.configs.system.hub import is_folder
from wamkit.data_prep.encoders import load_video_encoder
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.normalization import Normalizer
from wamkit.pipeline.model.batch import Batch, Noise, to_device
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.training.metrics import loss_key
from wamkit.pipeline.training.validation_batches import shared_batches

if TYPE_CHECKING:
    from wamkit.pipeline.training.engine import Engine

log = logging.getLogger(__name__)


class ValidationResult(NamedTuple):
    """What one validation found."""

    metrics: dict[str, float]
    picture: Image.Image | None  # real frames above imagined ones; only rank 0 has it


class _Sums(NamedTuple):
    """One robot's sums over its validation windows."""

    losses: dict[str, float]
    windows: float
    actions: float  # how many lie inside their episode
    error: float  # of the sampled actions
    mean_action_error: float


@torch.no_grad()
def validate(engine: "Engine", dataset: TrainingData, settings: Settings, windows: int) -> ValidationResult:
    """Checks the model on up to `windows` validation windows, always with the same noise. All ranks must call it.

    Several robots share the windows equally, though each gets at least one.
    """
    ranks = engine.ranks
    spec = engine.spec
    robots = range(max(1, len(spec.robots)))
    counts = [min(max(1, windows // len(robots)), dataset.validation_size(robot)) for robot in robots]

    sums = torch.zeros(len(robots), 1, dtype=torch.float64)
    real_and_imagined = None
    engine.model.eval()
    for batch, noise, is_counted in shared_batches(dataset, spec, counts, engine.batching, ranks.data_rank):
        # Compiling the blocks again for these few passes would take longer than all validations of a run.
        with torch.compiler.set_stance("force_eager") if engine.compiled else nullcontext():
            losses, actions, imagined = _predict(
                engine, batch, noise, imagine=engine.imagines and real_and_imagined is None
            )
        if imagined is not None:
            real_and_imagined = torch.stack([batch.latents[0].float(), imagined[0].cpu()])
        sums = sums + _sum_by_robot(torch.stack(list(losses.values())).cpu(), actions, batch, is_counted, spec)
        ranks.heartbeat()
    engine.model.train()

    # Tensor-parallel peers have seen the same samples.
    totals = ranks.gather(sums.flatten().tolist()).sum(0).view_as(sums) / ranks.tensor_size
    by_robot = [_Sums(dict(zip(losses, row, strict=False)), *row[len(losses) :]) for row in totals.tolist()]
    metrics = _metrics(by_robot, dataset, spec)
    if ranks.is_rank0 and real_and_imagined is not None:
        return ValidationResult(metrics, _draw(real_and_imagined, engine, settings))
    return ValidationResult(metrics, None)


def _predict(
    engine: "Engine", batch: Batch, noise: Noise, imagine: bool
) -> tuple[dict[str, Tensor], Tensor, Tensor | None]:
    """Returns the losses, the sampled actions on the CPU, and with `imagine` the imagined latents."""
    batch, noise = to_device(batch, engine.ranks.device), to_device(noise, engine.ranks.device)
    losses = engine.forward(batch, noise)
    if not (imagine or engine.model.has_actions):
        return losses, batch.actions.cpu(), None
    current = batch.latents[:, :, :1]
    padding = None
    if engine.spec.inputs.canvas:  # A missing camera's tile is not visible either, but its latents are not zeros.
        padding = ~batch.visible[:, None, None] & (current == 0).all(1, keepdim=True)
    start = noise.action[:, 0]
    actions, latents = sample(engine.acting_model, current, batch.conditions, noise.video, start, imagine, padding)
    return losses, actions.cpu(), latents


def _sum_by_robot(losses: Tensor, actions: Tensor, batch: Batch, is_counted: Tensor, spec: ModelSpec) -> Tensor:
    """Returns the numbers of `_Sums` for each robot, from the `losses` [names, B] and the sampled `actions`."""
    sums = torch.zeros(max(1, len(spec.robots)), len(losses) + len(_Sums._fields) - 1)
    for robot in batch.conditions.robot.unique().tolist():
        own = spec.of_robot(robot)
        chosen = is_counted & (batch.conditions.robot == robot)
        mask = chosen[:, None] & batch.action_mask
        values = slice(own.inputs.action_dim)
        errors = _action_errors(actions[mask][:, values], batch.actions[mask][:, values], own.scaling)
        sums[robot] = torch.stack([*losses[:, chosen].sum(1), chosen.sum(), mask.sum(), *errors])
    return sums


def _action_errors(sampled: Tensor, real: Tensor, scaling: Scaling) -> list[Tensor]:
    """Returns the summed squared errors, in the robot's units, of the `sampled` actions [N, A] and of the mean action.

    Relative values are left relative. The state cancels in their error, and their mean is the baseline that holds the
    robot near where it is, which is far harder to beat than the mean of the absolute values.
    """
    normalizer = Normalizer(scaling.action, scaling.mode)
    real = normalizer.unnormalize(real)
    guesses = (normalizer.unnormalize(sampled), torch.tensor(scaling.action.mean))
    return [(guess - real).square().mean(1).sum() for guess in guesses]


def _metrics(by_robot: list[_Sums], dataset: TrainingData, spec: ModelSpec) -> dict[str, float]:
    if not spec.robots:
        return _robot_metrics(by_robot[0], dataset.holds_out())
    # Losses are in normalised units, so they have a mean over robots. Errors are in each robot's own, and have none.
    alike = [sums for robot, sums in enumerate(by_robot) if dataset.holds_out(robot) == dataset.holds_out()]
    means = {name: fmean(sums.losses[name] / sums.windows for sums in alike) for name in alike[0].losses}
    metrics = _robot_metrics(_Sums(means, 1, 0, 0, 0), dataset.holds_out())
    for number, (robot, sums) in enumerate(zip(spec.robots, by_robot, strict=True)):
        own = _robot_metrics(sums, dataset.holds_out(number))
        metrics |= {f"{key}/{robot.name}": value for key, value in own.items()}
    return metrics


def _robot_metrics(sums: _Sums, is_held_out: bool) -> dict[str, float]:
    metrics = {f"validation_{loss_key(name)}": total / sums.windows for name, total in sums.losses.items()}
    if sums.actions:
        metrics["action_mse"] = sums.error / sums.actions
        metrics["mean_action_mse"] = sums.mean_action_error / sums.actions
    if is_held_out:
        return metrics
    # These are from training demos. They get other names, so that nobody takes them for held-out figures.
    return {f"seen_{name.removeprefix('validation_')}": value for name, value in metrics.items()}


def _draw(latents: Tensor, engine: "Engine", settings: Settings) -> Image.Image | None:
    """Returns a picture of `latents` [2, C, T, H, W], with the real frames above the imagined ones."""
    folder = settings.prepare.encoders if is_folder(settings.prepare.encoders) else None
    try:
        # The VAE is loaded each time, so that it holds no GPU memory during training.
        frames = load_video_encoder(engine.spec.inputs.encoders, engine.ranks.device, folder).decode(latents)
    except Exception as error:
        log.warning("No picture of the future, since the VAE cannot be run: %s", error)
        return None
    return Image.fromarray(frames.permute(0, 3, 2, 4, 1).flatten(2, 3).flatten(0, 1).cpu().numpy())
