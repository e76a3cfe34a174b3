"""The work of `wam import`, which turns a released checkpoint into a model folder."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from wamkit.checkpoints.card import card_files
from wamkit.checkpoints.folder import local_copy
from wamkit.checkpoints.folder_writer import write_model
from wamkit.checkpoints.formats import fastwam_import
from wamkit.checkpoints.formats.fastwam import read_fastwam, sizes_of
from wamkit.checkpoints.formats.fastwam_statistics import read_statistics
from wamkit.checkpoints.tensors import check_shapes, shapes_of
from wamkit.configs.errors import UserError
from wamkit.configs.model import WAN
from wamkit.configs.settings import Settings
from wamkit.configs.spec import Encoders, ModelSpec
from wamkit.configs.system import storage
from wamkit.configs.system.hub import REPO, Snapshot, hub_name, is_folder
from wamkit.data_prep.encoders import identify_encoders
from wamkit.data_prep.encoders.weights import UMT5_WIDTH
from wamkit.pipeline.model.network import WorldActionModel
from wamkit.pipeline.model.weights import stored_shapes, weight_table

log = logging.getLogger(__name__)


def import_fastwam(file: str, statistics: str, out: str, settings: Settings, typed: Iterable[str] = ()) -> None:
    """Turns a Fast-WAM or Simple-WAM checkpoint into a model folder.

    Args:
        file: The `.pt` file, as a path, a URL or `hf://OWNER/NAME[@REVISION]/PATH`.
        statistics: The statistics file that was released beside it, in any of those forms.
        out: A new or empty folder.
        settings: They give what the checkpoint does not record, such as its paradigm and cameras.
        typed: The keys of the settings on the command line, which must all take effect.

    Raises:
        UserError: A setting is missing or would be ignored, or the files are not one whole model.
    """
    typed_keys = set(typed)
    fastwam_import.check_import_settings(settings, typed_keys)
    with _on_disk(statistics) as path:
        action, state = read_statistics(str(path))
    with _on_disk(file) as path:
        tensors = read_fastwam(path)
        sizes = sizes_of(shapes_of(tensors), file)
        if (len(action.min), len(state.min)) != (sizes["action_dim"], sizes["state_dim"]):
            raise UserError(
                f"{statistics} is for {len(action.min)} action and {len(state.min)} state values, and {file} has "
                f"{sizes['action_dim']} and {sizes['state_dim']}; give the statistics released beside it"
            )
        architecture = fastwam_import.imported_architecture(settings, sizes, typed_keys, file)
        encoders = _encoders(settings.prepare.encoders, sizes["text_dim"])
        spec = ModelSpec(
            architecture=architecture,
            inputs=fastwam_import.imported_inputs(settings.prepare, sizes, encoders),
            scaling=fastwam_import.imported_scaling(settings, action, state),
        )
        check_shapes(stored_shapes(weight_table(WorldActionModel.on_meta(spec))), shapes_of(tensors), file)
        origin = fastwam_import.imported_origin(tensors, architecture)
        write_model(out, spec, origin, tensors, fastwam_import.stored_precision(tensors), card_files)


def _encoders(name: str, text_dim: int) -> Encoders:
    """Identifies the encoders `name`, and warns if their text is not as wide as the checkpoint's `text_dim`."""
    if is_folder(name):
        encoders, width = identify_encoders(name)
    else:
        encoders = Encoders(name=name)  # A Hub model is not downloaded just to be hashed.
        width = UMT5_WIDTH
    if width != text_dim and (is_folder(name) or name == WAN):
        log.warning("it cannot act: it reads text of width %d, and prepare.encoders gives %d", text_dim, width)
    return encoders


@contextmanager
def _on_disk(url: str) -> Iterator[Path]:
    """Yields a local path for the file at `url`, which may be `hf://OWNER/NAME[@REVISION]/PATH`."""
    match = re.fullmatch(rf"(hf://{REPO}(?:@[^/]+)?)/(.+)", url)
    name = hub_name(match[1]) if match else None
    if match and name:
        yield Path(Snapshot(name).download(match[2]))
        return
    if not storage.is_file(url):
        raise UserError(f"{url} is not a file; one on the Hub is written hf://OWNER/NAME/FILE")
    with TemporaryDirectory(prefix="wamkit-") as scratch:
        yield Path(local_copy(url, scratch))
