"""Writes a model folder, without ever leaving less than a whole model where there was one."""

import hashlib
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from wamkit.checkpoints.folder import (
    CARD,
    CONFIG,
    DTYPES,
    PLOT,
    VERSION,
    WEIGHTS,
    ModelConfig,
    Precision,
    read_config,
)
from wamkit.checkpoints.origin import Origin
from wamkit.checkpoints.reading import read_ahead, verify
from wamkit.checkpoints.store import run_family
from wamkit.checkpoints.tensors import TensorFiles, check_shapes, group_names, shapes_of, write_tensors
from wamkit.checkpoints.views import cast
from wamkit.configs.errors import UserError
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage

log = logging.getLogger(__name__)

FILE_BYTES = 1_000_000_000  # A file is held in memory while it is written.


def write_model(
    out: str,
    spec: ModelSpec,
    origin: Origin,
    tensors: Mapping[str, Tensor],
    precision: Precision,
    card: Callable[[ModelConfig], dict[str, bytes]],
    run_dir: str | None = None,
) -> None:
    """Writes a model folder. A model that it replaces stays whole until the new one is complete.

    Args:
        out: A new or empty folder, or one that holds an earlier model of the same origin.
        spec: All that acting needs besides the weights.
        origin: Where the weights come from.
        tensors: The weights by name. Little more than one file's worth is held in memory at a time.
        precision: The type to store them in.
        card: Returns the model card's files by name, given the finished config.
        run_dir: The folder of the run that the weights come from, if they come from one.
    """
    old = check_target(out, origin.id, run_dir, origin.robot)
    # The leftovers of a failed export go first, since they may be what fills the disk.
    _remove_all_but(out, [CONFIG, CARD, PLOT, *old.files] if old else [])
    config = _write_weights(out, spec, origin, tensors, precision)
    pages = card(config)
    old_card = storage.read_if_there(storage.join(out, CARD)) if old else None
    if old and old_card is not None:
        if old.model_copy(update={"files": config.files}) == config:
            pages[CARD] = old_card  # Its owner may have edited it.
        elif old_card != card(old)[CARD]:
            _set_card_aside(out, old_card)
    for name, page in pages.items():
        storage.write_bytes(storage.join(out, name), page)
    storage.write_manifest(storage.join(out, CONFIG), "model", VERSION, config.model_dump(mode="json"))
    _remove_all_but(out, [CONFIG, *pages, *config.files])
    if old and old.origin.step != origin.step:
        log.info("The model of step %s has replaced that of step %s in %s.", origin.step, old.origin.step, out)


def _write_weights(
    out: str, spec: ModelSpec, origin: Origin, tensors: Mapping[str, Tensor], precision: Precision
) -> ModelConfig:
    """Writes the safetensors files, and returns the config that lists them."""
    shapes = dict(sorted(shapes_of(tensors).items()))
    dtype = DTYPES[precision]
    groups = group_names(shapes, FILE_BYTES // dtype.itemsize)
    tag = origin.fingerprint(precision, tensors)[:8]
    files = [f"model-{tag}-{number + 1:05d}-of-{len(groups):05d}.safetensors" for number in range(len(groups))]
    digest = hashlib.sha256()
    values = read_ahead(partial(cast, tensors, dtype=dtype), shapes)
    with closing(values):
        for file, names in zip(tqdm(files, "writing", unit="file", delay=2, disable=None), groups, strict=True):
            _write_file(storage.join(out, file), names, values, digest.update)
    return ModelConfig(
        spec=spec,
        origin=origin,
        precision=precision,
        parameters=sum(map(math.prod, shapes.values())),
        weights_hash=digest.hexdigest(),
        files=files,
    )


def _remove_all_but(out: str, kept: list[str]) -> None:
    for name in storage.list_names(out):
        if _is_model_file(name) and name not in kept:
            storage.remove(storage.join(out, name))


def _set_card_aside(out: str, card: bytes) -> None:
    name = f"README-{hashlib.sha256(card).hexdigest()[:8]}.md"
    storage.write_bytes(storage.join(out, name), card)
    log.warning("%s gets a new %s; the one that you edited is now %s", out, CARD, name)


def _write_file(url: str, names: list[str], values: Iterator[Tensor], update_hash: Callable[[Any], None]) -> None:
    """Writes the next `values` under these `names`, hashes them, and reads them back to check."""

    def add_to_hash(name: str) -> None:
        update_hash(name.encode())
        update_hash(tensors[name].flatten().view(torch.uint8).numpy())

    tensors = {}
    hashed = []
    # The hash must take the tensors in order, and is slower than a disk, so it runs beside the rest.
    with ThreadPoolExecutor(1) as hasher:
        for name in names:
            tensors[name] = next(values)
            hashed.append(hasher.submit(add_to_hash, name))
        write_tensors(url, tensors)
        written = TensorFiles([url])
        check_shapes(shapes_of(tensors), written.shapes, url)
        verify(written)  # This compares the stored bytes with the checksums that were taken in memory.
        for task in hashed:
            task.result()


def _is_model_file(name: str) -> bool:
    own = rf"({WEIGHTS}|{re.escape(CONFIG)}|{re.escape(CARD)}|{re.escape(PLOT)})"
    # The last pattern is the safetensors library's own temporary file.
    return bool(re.fullmatch(rf"{own}|\.{own}\.\w+\.partial|\.tmp\w{{6}}", name))


def check_target(out: str, origin_id: str, run_dir: str | None = None, robot: str | None = None) -> ModelConfig | None:
    """Checks that a model may be written to `out`, and returns the config of the model that it would replace, if any.

    Args:
        out: The folder to check.
        origin_id: The id of the run or the imported file that the new model comes from.
        run_dir: The folder of that run.
        robot: The new model's robot, if it is one out of several.

    Raises:
        UserError: `out` holds other files, or a model of another origin.
    """
    names = storage.list_names(out)
    if CONFIG not in names:
        # Weights are written first, so an interrupted export always leaves some.
        interrupted = all(map(_is_model_file, names)) and not set(names) <= {CARD, PLOT}
        if not storage.is_file(out) and (not names or interrupted):
            return None
    else:
        with suppress(UserError):
            old = read_config(storage.join(out, CONFIG))
            # A model inside a run's folder was copied along with the run, so the original still has its own.
            is_inside = run_dir and storage.resolved(out).startswith(f"{storage.resolved(run_dir)}/")
            is_copy = is_inside and run_family(old.origin.id) == run_family(origin_id)
            if (old.origin.id == origin_id or is_copy) and old.origin.robot == robot:
                return old
    raise UserError(f"{out} holds another model or other files; give a new or empty folder")
