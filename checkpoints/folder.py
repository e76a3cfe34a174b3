"""A model folder: `config.json`, which is its manifest, the weights in safetensors files, and a model card."""

import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from tqdm import tqdm

from wamkit.checkpoints.store import family
from wamkit.checkpoints.tensors import TensorFiles, check_shapes, group_names, shapes_of, write_tensors
from wamkit.configs.base import Frozen
from wamkit.configs.errors import UserError
from wamkit.configs.load import validate
from wamkit.configs.model import Architecture
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage
from wamkit.configs.system.hub import Snapshot, hub_name

log = logging.getLogger(__name__)

VERSION = 2
CONFIG, CARD, PLOT = "config.json", "README.md", "loss.png"
WEIGHTS = r"model-[0-9a-f]{8}-\d{5}-of-\d{5}\.safetensors"
FILE_BYTES = 1_000_000_000  # a file is held in memory while it is written

Precision = Literal["fp32", "bf16"]
ActingPrecision = Literal[Precision, "fp8"]  # FP8 is made from the stored weights as they are loaded
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Origin(Frozen):
    """Where the weights came from. It is published, so it holds no path or bucket name."""

    kind: Literal["run", "import"]
    id: str  # of the run, or of the imported file
    step: int | None = None
    base_model: str | None = None  # on the Hub
    data: str | None = None
    recipe: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    metrics: dict[str, float] = {}  # noqa: RUF012


class Config(Frozen):
    spec: ModelSpec
    origin: Origin
    precision: Precision
    parameters: int
    weights_hash: str  # SHA-256 of the tensors' names and bytes, whatever files they are in
    files: list[Annotated[str, Field(pattern=r"^model[\w.-]*\.safetensors$")]]

    def acting_spec(self, video_steps: int | None) -> ModelSpec:
        """The stored one, or with another number of video passes for each chunk."""
        stored = self.spec.architecture
        if video_steps in (None, stored.row.video_steps):
            return self.spec
        changed = validate(Architecture, stored.model_dump() | {"video_steps": video_steps})
        return self.spec.model_copy(update={"architecture": changed})

    def identity(self, precision: ActingPrecision | None, clip: bool, video_steps: int | None = None) -> dict[str, str]:
        """For results. The same weights act otherwise with other shifts, statistics or precision, so the id has all."""
        spec = self.acting_spec(video_steps).model_dump(exclude_defaults=True)
        acting = [self.weights_hash, spec, precision or self.precision, clip]
        digest = hashlib.sha256(json.dumps(acting, sort_keys=True).encode()).hexdigest()
        return {"weights_hash": self.weights_hash, "model_id": f"wam-{digest[:12]}"}


class ModelFolder(NamedTuple):
    config: Config
    locate: Callable[[str], str]  # a file's URL; for a Hub model, it is downloaded first

    @property
    def spec(self) -> ModelSpec:
        return self.config.spec

    def tensors(self) -> TensorFiles:
        return TensorFiles([self.locate(name) for name in self.config.files])


def read_model(source: str | os.PathLike[str], revision: str | None = None) -> ModelFolder:
    """A folder, URL or Hub name. No weights are read or downloaded yet."""
    source = os.fspath(source)
    locate: Callable[[str], str] = partial(storage.join, storage.absolute(source))
    if name := hub_name(source, revision):
        locate = Snapshot(name).download
    elif not storage.exists(source):
        hint = f"; if it is on the Hub, write hf://{source}" if hub_name(f"hf://{source}") else ""
        raise UserError(f"{source} does not exist{hint}")
    elif revision:
        raise UserError(f"{source} is a folder, and only a Hub model has revisions")
    elif not storage.exists(locate(CONFIG)):
        raise UserError(f"{source} is not a model folder: it has no {CONFIG}; `wam export` and `wam import` make one")
    return ModelFolder(_read_config(locate(CONFIG)), locate)


def _read_config(url: str) -> Config:
    return validate(Config, storage.read_manifest(url, "model", VERSION), url)


def describe_model(url: str) -> dict[str, Any]:
    config = read_model(url).config
    inputs = config.spec.inputs
    return {
        "kind": "model",
        "paradigm": config.spec.architecture.paradigm,
        "cameras": [tile.camera for tile in inputs.tiles],
        **inputs.model_dump(include={"fps", "action_dim", "state_dim"}),
        "encoders": inputs.encoders.name,
        "normalization": config.spec.scaling.mode,
        **config.model_dump(include={"parameters", "precision", "weights_hash"}),
        "origin": config.origin.kind,
        **config.origin.model_dump(include={"step", "data"}, exclude_none=True),
    }


def local_copy(url: str, scratch: str) -> str:
    """The file's own path, or that of a copy in the folder `scratch`."""
    if storage.is_local(url):
        return storage.absolute(url)
    copy = storage.join(scratch, url.rpartition("/")[2])
    storage.call("download", url, lambda fs, path: fs.get_file(path, copy))
    return copy


def cast(tensors: Mapping[str, Tensor], name: str, precision: Precision) -> Tensor:
    """A tensor of its own, fit to be published."""
    tensor = tensors[name].detach().to(DTYPES[precision], copy=True, memory_format=torch.contiguous_format)
    # Either end is NaN if any value is, and this takes one pass and no memory.
    if not all(end.isfinite() for end in tensor.aminmax()):
        raise UserError(f"{name} has values that are not finite; take an earlier checkpoint")
    return tensor


def write_model(
    out: str,
    spec: ModelSpec,
    origin: Origin,
    tensors: Mapping[str, Tensor],
    precision: Precision,
    card: Callable[[Config], dict[str, bytes]],
    run_dir: str | None = None,
) -> None:
    """Holds one file's tensors at a time. A model that it replaces at `out` stays whole until this one is.

    `run_dir` is the folder of the run that the weights come from, if they do.
    """
    old = check_target(out, origin.id, run_dir)
    # What an export that failed has left may be what fills the disk.
    _remove_all_but(out, [CONFIG, CARD, PLOT, *old.files] if old else [])
    shapes = dict(sorted(shapes_of(tensors).items()))
    groups = group_names(shapes, FILE_BYTES // DTYPES[precision].itemsize)
    # Other weights must get other names, even at the same step of a run that was rolled back.
    content = [origin.id, origin.step, precision, getattr(tensors, "checksums", None)]
    tag = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]
    files = [f"model-{tag}-{number + 1:05d}-of-{len(groups):05d}.safetensors" for number in range(len(groups))]
    digest = hashlib.sha256()
    for file, names in zip(tqdm(files, "writing", unit="file", delay=2, disable=None), groups, strict=True):
        _write_file(storage.join(out, file), {name: cast(tensors, name, precision) for name in names}, digest.update)

    parameters = sum(map(math.prod, shapes.values()))
    config = Config(
        spec=spec,
        origin=origin,
        precision=precision,
        parameters=parameters,
        weights_hash=digest.hexdigest(),
        files=files,
    )
    pages = card(config)
    if old and (text := storage.read_if_there(storage.join(out, CARD))) is not None:
        if old.model_copy(update={"files": files}) == config:
            pages[CARD] = text  # Its owner may have written in it.
        elif text != card(old)[CARD]:
            _set_aside(out, text)
    for name, page in pages.items():
        storage.write_bytes(storage.join(out, name), page)
    storage.write_manifest(storage.join(out, CONFIG), "model", VERSION, config.model_dump(mode="json"))
    _remove_all_but(out, [CONFIG, *pages, *files])
    if old and old.origin.step != origin.step:
        log.info("The model of step %s has replaced that of step %s in %s.", origin.step, old.origin.step, out)


def _remove_all_but(out: str, kept: list[str]) -> None:
    for name in storage.list_names(out):
        if _is_ours(name) and name not in kept:
            storage.remove(storage.join(out, name))


def _set_aside(out: str, card: bytes) -> None:
    name = f"README-{hashlib.sha256(card).hexdigest()[:8]}.md"
    storage.write_bytes(storage.join(out, name), card)
    log.warning("%s gets a new %s; the one that you edited is now %s", out, CARD, name)


def _write_file(url: str, tensors: dict[str, Tensor], feed: Callable[[Any], None]) -> None:
    write_tensors(url, tensors)
    written = TensorFiles([url])
    check_shapes(shapes_of(tensors), written.shapes, url)
    for name in tensors:
        # Reading a tensor compares its bytes with the checksum that was taken in memory.
        feed(name.encode())
        feed(written[name].flatten().view(torch.uint8).numpy())


def _is_ours(name: str) -> bool:
    own = rf"({WEIGHTS}|{re.escape(CONFIG)}|{re.escape(CARD)}|{re.escape(PLOT)})"
    # The last is the safetensors library's own draft.
    return bool(re.fullmatch(rf"{own}|\.{own}\.\w+\.partial|\.tmp\w{{6}}", name))


def check_target(out: str, origin_id: str, run_dir: str | None = None) -> Config | None:
    """Refuses an `out` that holds anything but an earlier model of the same origin, which it returns."""
    names = storage.list_names(out)
    if CONFIG not in names:
        # Weights are written first, so what an interrupted export leaves always has some.
        interrupted = all(map(_is_ours, names)) and not set(names) <= {CARD, PLOT}
        if not storage.is_file(out) and (not names or interrupted):
            return None
    else:
        with suppress(UserError):
            old = _read_config(storage.join(out, CONFIG))
            # A model inside a run's folder was copied along with the run, so the original still has its own.
            is_inside = run_dir and storage.resolved(out).startswith(f"{storage.resolved(run_dir)}/")
            if old.origin.id == origin_id or (is_inside and family(old.origin.id) == family(origin_id)):
                return old
    raise UserError(f"{out} holds another model or other files; give a new or empty folder")
