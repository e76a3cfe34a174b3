"""Checks on held-out episodes: the loss on fixed noise, the sampled actions' error, and the imagined future."""

import logging
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

from wamkit.configs.settings import Settings
from wamkit.configs.system.hub import is_folder
from wamkit.data_prep.encoders import load_video_encoder
from wamkit.pipeline.data.batches import validation_batches
from wamkit.pipeline.data.dataset import TrainingData
from wamkit.pipeline.data.normalization import Normalizer
from wamkit.pipeline.model.batch import Batch, Noise, to_device
from wamkit.pipeline.model.sampler import sample
from wamkit.pipeline.training.schedule import SampleNumbers

if TYPE_CHECKING:
    from wamkit.pipeline.training.engine import Engine

log = logging.getLogger(__name__)


@torch.no_grad()
def validate(engine: "Engine", dataset: TrainingData, settings: Settings, windows: int) -> dict[str, Any]:
    """All ranks must call it. On rank 0, `future` is a picture."""
    ranks, spec, size = engine.ranks, engine.spec, engine.batching.micro_batch
    count = min(windows, dataset.validation_size)
    # Under ZeRO 3 every rank must run the model as often, so the last batches are filled with uncounted samples.
    stop = count + -count % (size * ranks.data)
    numbers = SampleNumbers(engine.batching, ranks.data_rank, 0, stop)
    batches = validation_batches(dataset, spec.scaling, spec.architecture, numbers)
    scaler, mean_action = Normalizer(spec.scaling.action, spec.scaling.mode), torch.tensor(spec.scaling.action.mean)
    sums, pair = torch.zeros(6, dtype=torch.float64), None
    engine.model.eval()
    for these, (batch, noise) in zip(numbers, batches, strict=True):
        # Compiling the blocks again for these few passes would take longer than all validations of a run.
        with torch.compiler.set_stance("force_eager") if engine.compiled else nullcontext():
            losses, actions, latents = _predict(engine, batch, noise, imagine=pair is None)
        if latents is not None:
            pair = torch.stack([batch.latents[0].float(), latents[0].cpu()])
        counts = torch.tensor(these) < count
        steps = counts[:, None] & ~batch.action_is_pad
        real = scaler.unnormalize(batch.actions)
        errors = [(guess - real)[steps].square().mean(1).sum() for guess in (scaler.unnormalize(actions), mean_action)]
        sums += torch.stack([*losses[:, counts].sum(1), steps.sum(), *errors])
        ranks.heartbeat()
    engine.model.train()

    # Tensor-parallel peers have seen the same samples.
    loss, video, action, step_count, error, mean_error = (ranks.gather(sums.tolist()).sum(0) / ranks.tensor).tolist()
    line: dict[str, Any] = {
        "validation_loss": loss / count,
        "validation_loss_video": video / count,
        "validation_loss_action": action / count,
        "action_mse": error / step_count,
        "mean_action_mse": mean_error / step_count,
    }
    if not dataset.validation:
        # Under other names, so that nobody takes them for held-out figures.
        line = {f"seen_{name.removeprefix('validation_')}": value for name, value in line.items()}
    if ranks.is_first and pair is not None and (picture := _draw(pair, engine, settings)):
        line["future"] = picture
    return line


def _predict(engine: "Engine", batch: Batch, noise: Noise, imagine: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    batch, noise = to_device(batch, engine.ranks.device), to_device(noise, engine.ranks.device)
    losses = torch.stack(list(engine.forward(batch, noise).values()))
    current = batch.latents[:, :, :1]
    actions, latents = sample(engine.model, current, batch.conditions, noise.video, noise.action[:, 0], imagine)
    return losses.cpu(), actions.cpu(), latents


def _draw(pair: Tensor, engine: "Engine", settings: Settings) -> Image.Image | None:
    """The real frames above the imagined ones."""
    folder = settings.prepare.encoders if is_folder(settings.prepare.encoders) else None
    try:
        # Loaded each time, so that the VAE does not hold GPU memory during training.
        frames = load_video_encoder(engine.spec.inputs.encoders, engine.ranks.device, folder).decode(pair)
    except Exception as error:
        log.warning("No picture of the future, since the VAE cannot be run: %s", error)
        return None
    return Image.fromarray(frames.permute(0, 3, 2, 4, 1).flatten(2, 3).flatten(0, 1).cpu().numpy())
