"""Encodes parts in one process: threads decode ahead, the main thread encodes, and another uploads behind."""

import logging
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from threading import Event
from typing import NamedTuple

import torch
from tqdm import tqdm

from wamkit.configs.errors import UserError
from wamkit.configs.spec import Inputs
from wamkit.configs.system.retry import storage_errors
from wamkit.data_prep import progress, shards
from wamkit.data_prep.augment import Augmenter
from wamkit.data_prep.encoders import TINY, load_text_encoder, load_video_encoder
from wamkit.data_prep.encoders.base import VideoEncoder
from wamkit.data_prep.episode_facts import hash_video, measure_episode
from wamkit.data_prep.parts import SourcePlan
from wamkit.data_prep.plan import PreparePlan
from wamkit.data_prep.prefetch import run_ahead
from wamkit.data_prep.reuse import EarlierVersion, StoredBlock
from wamkit.data_prep.shards.facts import EpisodeFacts
from wamkit.data_prep.sources.episodes import BrokenEpisode, EpisodeRows, clear_tracebacks
from wamkit.data_prep.sources.health import check_values
from wamkit.data_prep.windows import FrameBlock, Segment, read_blocks, window_tensors

log = logging.getLogger(__name__)

LATENT_DTYPE = torch.bfloat16

Upload = Callable[[], None]
Decoded = EpisodeRows | EpisodeFacts | FrameBlock | StoredBlock | str
EarlierVersions = dict[str, EarlierVersion]  # of the sources that have changed, by name


class PartJob(NamedTuple):
    """One part of one source, which is still to be encoded."""

    source: int  # its position in `PreparePlan.new`
    part: shards.Part


def run_jobs(plan: PreparePlan, jobs: Sequence[PartJob], device: torch.device, bar_line: int = 0) -> None:
    """Encodes and uploads those `jobs` of `plan` on `device`. `bar_line` is the screen line of the progress bar."""
    with _limit_torch_threads(plan, device), ExitStack() as stack, ThreadPoolExecutor(1) as uploader:
        earlier = {
            entry.source.name: stack.enter_context(closing(EarlierVersion(plan.out, entry.replaces, entry.source)))
            for entry in plan.new
            if entry.replaces
        }
        pending: Future[None] | None = None
        # Text comes first, so that its encoder has left the GPU's memory when the VAE needs it.
        for kind, encode_parts in (("text", _text_parts), ("windows", _window_parts)):
            chosen = [job for job in jobs if job.part.kind == kind]
            if not chosen:
                continue
            with closing(encode_parts(plan, chosen, earlier, device, bar_line)) as uploads:
                for upload in uploads:
                    previous = pending
                    pending = uploader.submit(upload)
                    if previous:
                        previous.result()
        if pending:
            pending.result()


@contextmanager
def _limit_torch_threads(plan: PreparePlan, device: torch.device) -> Iterator[None]:
    """Leaves the cores to the decoders, unless Wan's encoders run on the CPU. torch's idle threads spin."""
    threads = torch.get_num_threads()
    if plan.inputs.encoders.name == TINY or device.type != "cpu":
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _progress_bar(total: int, unit: str, bar_line: int) -> tqdm:
    # In a log file, one line every half minute is enough.
    wait = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        total=total, unit=f" {unit}", position=bar_line, mininterval=wait, delay=wait, leave=False, smoothing=0.05
    )


def _text_parts(
    plan: PreparePlan, jobs: Sequence[PartJob], earlier: EarlierVersions, device: torch.device, bar_line: int
) -> Generator[Upload, None, None]:
    # An encoder is loaded when it is first needed, which for a source that has changed may be never.
    encoder = cache(partial(load_text_encoder, plan.inputs, device, plan.settings.encoders))
    batches = [plan.new[job.source].instructions(job.part.number) for job in jobs]
    with _progress_bar(sum(map(len, batches)), "instructions", bar_line) as bar:
        for job, instructions in zip(jobs, batches, strict=True):
            source = plan.new[job.source].source
            embeddings = earlier[source.name].embeddings(instructions) if source.name in earlier else {}
            if new := [instruction for instruction in instructions if instruction not in embeddings]:
                embeddings.update(zip(new, encoder().embed(new), strict=True))
            longest = [text for text in instructions if len(embeddings[text]) == plan.inputs.text_len]
            cut = sum(encoder().is_cut(longest)) if longest else 0
            with shards.TextWriter(plan.out, source, job.part.number) as writer:
                for instruction in instructions:
                    writer.add(instruction, _require_finite(embeddings[instruction], "text encoder"))
                progress.note_cut_instructions(plan.out, source, job.part.number, cut)
                yield writer.close()
            bar.update(len(instructions))


def _window_parts(
    plan: PreparePlan, jobs: Sequence[PartJob], earlier: EarlierVersions, device: torch.device, bar_line: int
) -> Generator[Upload, None, None]:
    encoder = cache(partial(load_video_encoder, plan.inputs.encoders, device, plan.settings.encoders))
    parts = [(plan.new[job.source], job.part.number) for job in jobs]
    stop = Event()
    decoders = (
        _decode(plan, source, segment, earlier.get(source.source.name), stop)
        for source, part in parts
        for segment in source.parts[part]
    )
    total = sum(source.count_windows(part) for source, part in parts)
    with _progress_bar(total, "windows", bar_line) as bar, run_ahead(decoders, stop) as decoded:
        for source, part in parts:
            with shards.WindowWriter(plan.out, source.source, part) as writer:
                for segment in source.parts[part]:
                    try:
                        for count in _write_segment(source, segment, next(decoded), encoder, writer, plan.inputs):
                            bar.update(count)
                    except BrokenEpisode as error:
                        _skip(plan, source, segment, str(error), writer)
                        clear_tracebacks(error)
                yield writer.close()


def _decode(
    plan: PreparePlan, source: SourcePlan, segment: Segment, earlier: EarlierVersion | None, stop: Event
) -> Generator[Decoded, None, None]:
    """Yields the rows of `segment`, its facts, its blocks of frames or of stored latents, and any notes on it."""
    episode = segment.episode
    if episode.problem:
        raise BrokenEpisode(episode.problem)
    reader = source.reader
    is_first = segment.start == 0
    with storage_errors("read", reader.folder.url):
        rows = reader.checked_rows(episode)
        outliers = list(check_values(rows, source.profiles, reader.settings.trust_values))
        notes = outliers if is_first else []
        yield rows
        video = hash_video(reader, episode, source.cameras.values()) if is_first or earlier else ""
        if is_first:
            yield measure_episode(rows, source.profiles, video)
        if earlier and (row := earlier.find_episode(episode.number, video)) is not None:
            yield from earlier.read_segment(row, segment)
            notes += earlier.camera_notes(row) if is_first else []
        else:
            yield from read_blocks(reader, segment, source.cameras, plan.inputs, stop, notes)
    yield from sorted(notes)


def _write_segment(
    source: SourcePlan,
    segment: Segment,
    decoded: Iterable[Decoded],
    encoder: Callable[[], VideoEncoder],
    writer: shards.WindowWriter,
    inputs: Inputs,
) -> Iterator[int]:
    """Encodes and writes what `_decode` yielded, and yields the number of windows in each block."""
    episode, start, stop = segment
    augmenter = Augmenter(source.source, inputs.tiles, source.cameras)
    for item in decoded:
        if isinstance(item, str):
            writer.note(item)
            continue
        if isinstance(item, EpisodeRows):
            rows = item
            label = shards.EpisodeRecord(episode.number, episode.name, source.reader.settings.task or rows.task)
            actions = None if rows.actions is None else rows.actions[start:stop]
            states = None if rows.states is None else rows.states[start:stop]
            writer.begin(label, stop - start, actions, states)
            continue
        if isinstance(item, EpisodeFacts):
            writer.describe(item)
            continue
        if isinstance(item, StoredBlock):
            latents = item.latents
        else:
            latents = _require_finite(augmenter.encode(encoder(), item, episode.number).to(LATENT_DTYPE).cpu(), "VAE")
        starts = item.starts.repeat(source.source.copies)
        tensors = {"latents": latents, **window_tensors(starts, episode.length, rows, inputs)}
        texts = [(frame, rows.instructions[frame]) for frame in starts.tolist()]
        writer.add_many([(frame, text, source.instruction_number(text)) for frame, text in texts], tensors)
        yield len(starts)


def _skip(plan: PreparePlan, source: SourcePlan, segment: Segment, cause: str, writer: shards.WindowWriter) -> None:
    message = f"{source.source.name}, {segment.episode.name}: {cause}"
    if not plan.settings.skip_broken:
        raise UserError(f"{message}\nmend it and run again, or leave it out with prepare.skip_broken=true")
    log.warning("skipped %s", message)
    writer.skip(shards.EpisodeRecord(segment.episode.number, segment.episode.name, ""), cause)


def _require_finite(tensor: torch.Tensor, encoder: str) -> torch.Tensor:
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise UserError(f"the {encoder} gave NaN or infinity; check the weights that prepare.encoders names")
    return tensor
