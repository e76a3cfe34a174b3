"""Checks the model on held-out episodes: its loss on fixed noise, its actions' error, and its imagined future."""

import logging
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from wamkit.configs.settings import Settings
from wamkit.configs.spec import Scaling
from wamkit.configs.system.hub import is_folder
from wamkit.data_prep.encoders import load_video_encoder
from wamkit.pipeline.data.batches import validation_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.normalization import Normalizer
from wamkit.pipeline.model.batch import Batch, Noise, to_device
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.training.metrics import loss_key
from wamkit.pipeline.training.schedule import SampleNumbers

if TYPE_CHECKING:
    from wamkit.pipeline.training.engine import Engine

log = logging.getLogger(__name__)


class ValidationResult(NamedTuple):
    """What one validation found."""

    metrics: dict[str, float]
    picture: Image.Image | None  # real frames above imagined ones; only rank 0 has it


@torch.no_grad()
def validate(engine: "Engine", dataset: TrainingData, settings: Settings, windows: int) -> ValidationResult:
    """Checks the model on up to `windows` validation windows, always with the same noise. All ranks must call it."""
    ranks = engine.ranks
    spec = engine.spec
    count = min(windows, dataset.validation_size())
    # Under ZeRO 3 every rank must run the model equally often, so the last batches are filled with uncounted samples.
    padded_count = count + -count % (engine.batching.micro_batch * ranks.data_size)
    sample_numbers = SampleNumbers(engine.batching, ranks.data_rank, 0, padded_count)
    batches = validation_batches(dataset, spec, sample_numbers)

    sums = torch.zeros(1, dtype=torch.float64)
    real_and_imagined = None
    engine.model.eval()
    for numbers, (batch, noise) in zip(sample_numbers, batches, strict=True):
        # Compiling the blocks again for these few passes would take longer than all validations of a run.
        with torch.compiler.set_stance("force_eager") if engine.compiled else nullcontext():
            losses, actions, imagined = _predict(engine, batch, noise, imagine=real_and_imagined is None)
        if imagined is not None:
            real_and_imagined = torch.stack([batch.latents[0].float(), imagined[0].cpu()])
        is_counted = torch.tensor(numbers) < count
        loss_sums = torch.stack(list(losses.values())).cpu()[:, is_counted].sum(1)
        sums = sums + torch.stack([*loss_sums, *_action_errors(actions, batch, is_counted, spec.scaling)])
        ranks.heartbeat()
    engine.model.train()

    # Tensor-parallel peers have seen the same samples.
    totals = ranks.gather(sums.tolist()).sum(0) / ranks.tensor_size
    *loss_totals, action_count, error, mean_action_error = totals.tolist()
    metrics = {f"validation_{loss_key(name)}": total / count for name, total in zip(losses, loss_totals, strict=True)}
    metrics["action_mse"] = error / action_count
    metrics["mean_action_mse"] = mean_action_error / action_count
    if not dataset.validation:
        # These are from training demos. They get other names, so that nobody takes them for held-out figures.
        metrics = {f"seen_{name.removeprefix('validation_')}": value for name, value in metrics.items()}
    if ranks.is_rank0 and real_and_imagined is not None:
        return ValidationResult(metrics, _draw(real_and_imagined, engine, settings))
    return ValidationResult(metrics, None)


def _predict(
    engine: "Engine", batch: Batch, noise: Noise, imagine: bool
) -> tuple[dict[str, Tensor], Tensor, Tensor | None]:
    """Returns the losses, the sampled actions on the CPU, and with `imagine` the imagined latents."""
    batch, noise = to_device(batch, engine.ranks.device), to_device(noise, engine.ranks.device)
    losses = engine.forward(batch, noise)
    current = batch.latents[:, :, :1]
    actions, latents = sample(engine.model, current, batch.conditions, noise.video, noise.action[:, 0], imagine)
    return losses, actions.cpu(), latents


def _action_errors(actions: Tensor, batch: Batch, is_counted: Tensor, scaling: Scaling) -> list[Tensor]:
    """Returns how many actions count, and the summed squared errors of `actions` and of the data's mean action."""
    normalizer = Normalizer(scaling.action, scaling.mode)
    mask = is_counted[:, None] & ~batch.action_is_pad
    real = normalizer.unnormalize(batch.actions)
    guesses = (normalizer.unnormalize(actions), torch.tensor(scaling.action.mean))
    return [mask.sum(), *((guess - real)[mask].square().mean(1).sum() for guess in guesses)]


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
