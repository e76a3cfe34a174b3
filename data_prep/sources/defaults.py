"""Completes another package's reader, by finding the attributes that it left unset."""

from collections.abc import Iterator

from wamkit.configs.errors import UserError
from wamkit.configs.prepare import NONE
from wamkit.data_prep.sources import checks
from wamkit.data_prep.sources.base import ASSUMED_FPS, SourceReader
from wamkit.data_prep.sources.episodes import KINDS, BrokenEpisode, EpisodeRows, clear_tracebacks


def complete_reader(reader: SourceReader) -> None:
    """Checks a newly made `reader`, and sets what it left unset from its settings and its rows."""
    checks.check_attributes(reader)
    rate = reader.fps or reader.settings.fps
    reader.fps = float(rate) if rate else None
    for kind in KINDS:
        _complete_values(reader, kind)
    if not hasattr(reader, "instructions"):
        _collect_instructions(reader)
    checks.check_storable(reader)


def _complete_values(reader: SourceReader, kind: str) -> None:
    """Sets the size and the column names of the action or the state."""
    configured = getattr(reader.settings, kind)
    if configured == (NONE,):
        setattr(reader, kind, ())
        setattr(reader, f"{kind}_dim", 0)
        return
    if not hasattr(reader, f"{kind}_dim"):
        values = next(_readable_rows(reader)).values(kind)
        setattr(reader, f"{kind}_dim", 0 if values is None else values.shape[1])
    if reader.size(kind) and not getattr(reader, kind):
        setattr(reader, kind, (kind,))
    if configured and tuple(configured) != tuple(getattr(reader, kind)):
        raise UserError(
            f"prepare.{kind}={','.join(configured)} would do nothing for {reader.folder.url}, whose reader offers no "
            f"choice of columns; leave it out, or set it to {NONE}"
        )


def _collect_instructions(reader: SourceReader) -> None:
    instructions: dict[str, None] = {}
    without_instruction = 0
    for rows in _readable_rows(reader):
        instructions |= dict.fromkeys(rows.instructions)
        without_instruction += not all(rows.instructions)
    fallback = reader.settings.instruction or ""
    reader.instructions = list(dict.fromkeys(text or fallback for text in instructions))
    reader.without_instruction = without_instruction


def _readable_rows(reader: SourceReader) -> Iterator[EpisodeRows]:
    """Yields the rows of at least one episode. Broken episodes are reported later, when they are prepared."""
    problems = []
    episodes = reader.checked_episodes(reader.cameras, reader.fps or ASSUMED_FPS)
    for episode in episodes:
        try:
            if episode.problem or episode.length < 1:
                raise BrokenEpisode(episode.problem or "it has no frames")
            yield checks.check_rows(reader, episode, reader.rows(episode))
        except BrokenEpisode as error:
            problems.append(f"; {episode.name}: {error}")
            clear_tracebacks(error)
    if len(problems) == len(episodes):
        raise UserError(f"{reader.folder.url} has no usable episode{''.join(problems[:3])}")
