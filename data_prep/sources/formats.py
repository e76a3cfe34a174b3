"""Recognises data that no reader takes, so that it is named and its videos do not pass for action-free clips."""

import re
from collections.abc import Iterable

from wamkit.configs.errors import format_list
from wamkit.data_prep.sources.folder import SourceFolder

CONVERT = "convert the demos to LeRobot v2 or v3, or write a reader for them (docs/extending/readers.md)"
SNIFFED_FILES = 32
SNIFFED_BYTES = 1 << 16

# The first that matches names the data.
_FORMATS = {
    "LeRobot v1 data": r"(^|/)meta_data/info\.json$",
    "RLDS or TFRecord data": r"\.(tfrecords?|array_record)($|[-.])",
    "Lance data": r"\.lance($|/)",
    "Zarr data": r"\.zarr($|/|\.zip$)|(^|/)zarr\.json$",
    "ROS bags or MCAP logs": r"\.(bag|db3|mcap)$",
    "Rerun logs": r"\.rrd$",
    "parquet tables (LeRobot v2 and v3 need meta/info.json too)": r"\.(parquet|pq)$",
    "Arrow tables": r"\.(arrows?|feather|ipc)$",
    "stored arrays": r"\.(np[yz]|pkl|pickle|pth?|safetensors|mat|msgpack|hdf|nc|sqlite3?)(\.(gz|xz|zst))?$",
}
_TEXT_TABLE = re.compile(r"\.(csv|tsv|jsonl?|ndjson|ya?ml|txt|dat)$", re.IGNORECASE)
_ROBOT_WORD = r"(action|joint|qpos|gripper|proprio|ee_pos|eef|observation\.state)"
_ROBOT_TABLE = re.compile(
    rf"""(^|[,;\t])\ *"?[\w.]*{_ROBOT_WORD}[\w.]*"?\ *([,;\t].*)?\n(.*\n)?.*\d(\.|,\d+;)-?\d  # a header, above numbers
    | {_ROBOT_WORD}[\w.]*"?\s*:[\s\["]*(-\s+)*-?\d  # a key, before numbers
    | ^([-+]?\d[-+.\de]*[,;\t\ ]+){{2,}}[-+]?\d+[.,]\d  # rows of bare numbers""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_ARCHIVE = re.compile(r"\.(tar|tgz|zip|7z)(\.|$)", re.IGNORECASE)


def name_format(paths: Iterable[str]) -> str | None:
    """Returns the name of an unsupported format among `paths`, with example files, or None if there is none."""
    paths = sorted(paths)
    for name, pattern in _FORMATS.items():
        if found := list(filter(re.compile(pattern, re.IGNORECASE).search, paths)):
            return f"{name}: {format_list(found, 3)}"
    return None


def find_actions(folder: SourceFolder) -> str | None:
    """Describes the files of `folder` that may hold actions, or returns None if there are none.

    A text file counts only if it looks like a table of a robot's values.
    """
    tables = sorted(path for path, file in folder.files.items() if file.size and _TEXT_TABLE.search(path))
    # Only one file of each naming pattern is read, since every clip may have its own.
    by_pattern = {re.sub(r"\d+", "", path.rpartition("/")[2]): path for path in tables}
    found = []
    for path in list(by_pattern.values())[:SNIFFED_FILES]:
        lines = folder.read_bytes(path, size=SNIFFED_BYTES).decode("utf-8-sig", "replace").splitlines()
        if _ROBOT_TABLE.search("\n".join(line[:2000] for line in lines)):
            found.append(path)
    if description := name_format(folder.files):
        return description
    return f"tables of numbers: {format_list(found, 3)}" if found else None


def explain_no_source(folder: SourceFolder) -> str:
    """Returns the end of the error about a `folder` in which no reader finds a dataset."""
    if any(re.search(r"(^|/)parts/[0-9a-f]{16}/|(^|/)index/[0-9a-f]{16}/", path) for path in folder.files):
        return ", but shards that `wam prepare` made. To train on several shard sets, write 'data.shards=[A, B]'"
    if unread := name_format(folder.files):
        return f". It has {unread}. wamkit does not read these; {CONVERT}"
    if archives := sorted(filter(_ARCHIVE.search, folder.files)):
        return (
            f", only archives ({format_list(archives, 3)} in {folder.url}); unpack them, with `tar -xf NAME` or "
            "`cat NAME.part-* | tar -xzf -`, and name the folder that results"
        )
    return f", only {format_list(sorted(folder.files), 3)}" if folder.files else ""
