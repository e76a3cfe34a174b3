"""Does parts in one process: threads decode ahead, the main thread encodes, and another uploads behind."""

import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event
from typing import NamedTuple

import torch
from tqdm import tqdm

from wamkit.configs.errors import UserError
from wamkit.configs.system.retry import storage_errors
from wamkit.data_prep import ledger, shards
from wamkit.data_prep.encoders import TINY, load_text_encoder, load_video_encoder
from wamkit.data_prep.encoders.base import VideoEncoder
from wamkit.data_prep.parts import SourcePlan
from wamkit.data_prep.plan import PreparePlan
from wamkit.data_prep.prefetch import run_ahead
from wamkit.data_prep.sources.episodes import BrokenEpisode, EpisodeRows, clear_tracebacks
from wamkit.data_prep.sources.health import check_values
from wamkit.data_prep.windows import FrameBlock, Stretch, read_blocks, window_tensors

log = logging.getLogger(__name__)

LATENT_DTYPE = torch.bfloat16

Upload = Callable[[], None]
Decoded = EpisodeRows | FrameBlock | str


class PartJob(NamedTuple):
    source: int  # in `PreparePlan.new`
    part: shards.Part


def run_jobs(plan: PreparePlan, jobs: Sequence[PartJob], device: torch.device, line: int = 0) -> None:
    """`line` is the one that this process's progress bar takes."""
    with _leaving_cores_to_decoders(plan, device), ThreadPoolExecutor(1) as uploader:
        pending: Future[None] | None = None
        # Text comes first, so that its encoder has left the GPU's memory when the VAE needs it.
        for kind, work in (("text", _text_parts), ("windows", _window_parts)):
            if chosen := [job for job in jobs if job.part.kind == kind]:
                with closing(work(plan, chosen, device, line)) as uploads:
                    for upload in uploads:
                        before, pending = pending, uploader.submit(upload)
                        if before:
                            before.result()
        if pending:
            pending.result()


@contextmanager
def _leaving_cores_to_decoders(plan: PreparePlan, device: torch.device) -> Iterator[None]:
    """torch's threads spin between small operations, so it keeps them only to run Wan's encoders on a CPU."""
    threads = torch.get_num_threads()
    if plan.inputs.encoders.name == TINY or device.type != "cpu":
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _progress(total: int, unit: str, line: int) -> tqdm:
    # In a log file, one line every half minute is enough.
    wait = 0.2 if sys.stderr.isatty() else 30
    return tqdm(total=total, unit=f" {unit}", position=line, mininterval=wait, delay=wait, leave=False, smoothing=0.05)


def _text_parts(
    plan: PreparePlan, jobs: Sequence[PartJob], device: torch.device, line: int
) -> Generator[Upload, None, None]:
    encoder = load_text_encoder(plan.inputs, device, plan.settings.encoders)
    batches = [plan.new[job.source].instructions(job.part.number) for job in jobs]
    with _progress(sum(map(len, batches)), "instructions", line) as bar:
        for job, instructions in zip(jobs, batches, strict=True):
            source = plan.new[job.source].source
            with shards.TextWriter(plan.out, source, job.part.number) as writer:
                for instruction, embedding in zip(instructions, encoder.embed(instructions), strict=True):
                    writer.add(instruction, _finite(embedding, "text encoder"))
                ledger.note_cut_instructions(plan.out, source, job.part.number, sum(encoder.is_cut(instructions)))
                yield writer.close()
            bar.update(len(instructions))


def _window_parts(
    plan: PreparePlan, jobs: Sequence[PartJob], device: torch.device, line: int
) -> Generator[Upload, None, None]:
    encoder = load_video_encoder(plan.inputs.encoders, device, plan.settings.encoders)
    parts = [(plan.new[job.source], job.part.number) for job in jobs]
    stop = Event()
    decoders = (_decode(plan, source, stretch, stop) for source, part in parts for stretch in source.parts[part])
    total = sum(source.count_windows(part) for source, part in parts)
    with _progress(total, "windows", line) as bar, run_ahead(decoders, stop) as decoded:
        for source, part in parts:
            with shards.WindowWriter(plan.out, source.source, part) as writer:
                for stretch in source.parts[part]:
                    try:
                        for count in _write_stretch(source, stretch, next(decoded), encoder, writer):
                            bar.update(count)
                    except BrokenEpisode as error:
                        _skip(plan, source, stretch, str(error), writer)
                        clear_tracebacks(error)
                yield writer.close()


def _decode(plan: PreparePlan, source: SourcePlan, stretch: Stretch, stop: Event) -> Generator[Decoded, None, None]:
    """Its rows, its blocks, and then any notes on it."""
    if stretch.episode.problem:
        raise BrokenEpisode(stretch.episode.problem)
    reader = source.reader
    with storage_errors("read", reader.folder.url):
        rows = reader.checked_rows(stretch.episode)
        outliers = list(check_values(rows, source.profiles, reader.settings.trust_values))
        notes = outliers if stretch.start == 0 else []
        yield rows
        yield from read_blocks(reader, stretch, source.cameras, plan.inputs, stop, notes)
    yield from sorted(notes)


def _write_stretch(
    source: SourcePlan,
    stretch: Stretch,
    decoded: Iterable[Decoded],
    encoder: VideoEncoder,
    writer: shards.WindowWriter,
) -> Iterator[int]:
    """Yields the number of windows in each block."""
    episode, start, stop = stretch
    for item in decoded:
        if isinstance(item, str):
            writer.note(item)
            continue
        if isinstance(item, EpisodeRows):
            rows = item
            label = shards.EpisodeRecord(episode.number, episode.name, source.reader.settings.task or rows.task)
            owned = [None if values is None else values[start:stop] for values in (rows.actions, rows.states)]
            writer.begin(label, stop - start, *owned)
            continue
        latents = _finite(encoder.encode_windows(item.frames, item.windows).to(LATENT_DTYPE).cpu(), "VAE")
        tensors = {"latents": latents, **window_tensors(item.starts, episode.length, rows)}
        texts = [(frame, rows.instructions[frame]) for frame in item.starts.tolist()]
        writer.add_many([(frame, text, source.instruction_number(text)) for frame, text in texts], tensors)
        yield len(item.starts)


def _skip(plan: PreparePlan, source: SourcePlan, stretch: Stretch, cause: str, writer: shards.WindowWriter) -> None:
    message = f"{source.source.name}, {stretch.episode.name}: {cause}"
    if not plan.settings.skip_broken:
        raise UserError(f"{message}\nmend it and run again, or leave it out with prepare.skip_broken=true")
    log.warning("skipped %s", message)
    writer.skip(shards.EpisodeRecord(stretch.episode.number, stretch.episode.name, ""), cause)


def _finite(tensor: torch.Tensor, encoder: str) -> torch.Tensor:
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise UserError(f"the {encoder} gave NaN or infinity; check the weights that prepare.encoders names")
    return tensor
