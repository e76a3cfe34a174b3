"""The HDF5 layouts that recording tools write, and how each differs from upright RGB with a row for each frame."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import h5py
import numpy as np

from wamkit.data_prep.sources.episodes import BrokenEpisode
from wamkit.data_prep.sources.folder import SourceFolder, last_names, natural_key
from wamkit.data_prep.sources.pictures import count_channels, is_depth

Datasets = dict[str, h5py.Dataset]


class Demo(NamedTuple):
    """One episode of an HDF5 file. The names of its datasets are below `group`."""

    format: str
    cameras: dict[str, str]
    action: list[str]
    state: list[str]
    group: str = ""
    instructions: tuple[str, ...] = ()  # wordings of the one task, which its windows take in turn
    task: str | None = None
    fps: float | None = None
    turn: Literal["half", "mirror"] | None = None  # what to do with its images
    action_is_next_row: bool = False


def find_demos(folder: SourceFolder, path: str, file: h5py.File, datasets: Datasets) -> Iterator[tuple[Demo, Datasets]]:
    """Yields each demo in the open `file`, with those of its `datasets` that belong to that demo.

    Raises:
        BrokenEpisode: The file, which is `path` in `folder`, has none of the known layouts.
    """
    groups: dict[str, Datasets] = {}
    for name, dataset in datasets.items():
        if match := re.fullmatch(r"(data/[^/]+)/(.+)", name):
            groups.setdefault(match[1], {})[match[2]] = dataset
    if any(is_raw_image(dataset) for group in groups.values() for dataset in group.values()):
        ordered = sorted(groups, key=natural_key)
        action_is_next_row = _observes_after_acting(file["data"].attrs, groups[ordered[0]])
        for group in ordered:
            yield _robosuite(path, file, group, groups[group], action_is_next_row), groups[group]
    elif cameras := _cameras(datasets, r"observations/images/([^/]+)"):
        yield Demo("ALOHA", cameras, ["action"], ["observations/qpos"]), datasets
    elif cameras := _cameras(datasets, r"observation/([^/]+)/rgb"):
        yield _robotwin(folder, path, cameras), datasets
    elif cameras := _cameras(datasets, r"vision/([^/]+)/colors"):
        yield _robotwin_paired(folder, path, cameras, datasets), datasets
    else:
        raise BrokenEpisode(f"{path} is not laid out as LIBERO, robomimic, ALOHA or RoboTwin write, with cameras")


def is_raw_image(dataset: h5py.Dataset) -> bool:
    """Returns whether `dataset` has a picture for each frame. One channel that is not uint8 is depth or a mask."""
    channels = count_channels(dataset.shape[1:]) if dataset.ndim else None
    return channels is not None and (channels > 1 or dataset.dtype == "uint8")


def _cameras(datasets: Datasets, pattern: str) -> dict[str, str]:
    matches = filter(None, (re.fullmatch(pattern, name) for name in datasets))
    return {match[1]: match[0] for match in matches if not _is_depth_or_mask(match[0], datasets[match[0]])}


def _is_depth_or_mask(name: str, dataset: h5py.Dataset) -> bool:
    channels = count_channels(dataset.shape[1:]) if dataset.ndim else None
    return is_depth(name, channels) or bool(re.search(r"(^|[/_])(seg|segmentation|mask)($|_)", name))


def _parse_json(text: Any) -> dict[str, Any]:
    content = json.loads(text or "{}")
    return content if isinstance(content, dict) else {}


def _observes_after_acting(attributes: h5py.AttributeManager, datasets: Datasets) -> bool:
    """LIBERO's own files pair each action with the observation that follows it, and regenerated ones do not."""
    joints = datasets.get("obs/joint_states")
    simulator = datasets.get("states")
    if joints is not None and simulator is not None and joints.ndim == simulator.ndim == 2 and len(joints) > 1:
        # In both, `states` is the simulator's before the action: the time, and then the arm's joints.
        observed = joints[()]
        simulated = simulator[:, 1 : 1 + joints.shape[1]]
        if observed.shape == simulated.shape:
            before = np.abs(observed[:-1] - simulated[:-1]).mean()
            after = np.abs(observed[:-1] - simulated[1:]).mean()
            if min(before, after) < max(before, after) / 2:
                return bool(after < before)
    # Only LIBERO's own script writes these.
    return any(name in attributes for name in ("problem_info", "bddl_file_name"))


def _robosuite(path: str, file: h5py.File, group: str, datasets: Datasets, action_is_next_row: bool) -> Demo:
    attributes = file["data"].attrs
    cameras = {key: name for key, name in _cameras(datasets, r"obs/([^/]+)").items() if is_raw_image(datasets[name])}
    environment = _parse_json(attributes.get("env_args"))
    fps = (environment.get("env_kwargs") or {}).get("control_freq")
    if "agentview_rgb" not in cameras:
        # robomimic turns the renderer's images upright before it stores them.
        parts = [f"obs/robot{arm}_{part}" for arm in "01" for part in ("eef_pos", "eef_quat", "gripper_qpos")]
        state = [name for name in parts if name in datasets] or parts[:3]
        language = _parse_json(file[group].attrs.get("ep_meta")).get("lang") or environment.get("lang")
        texts = (str(language),) if language else ()
        return Demo("robomimic", cameras, ["actions"], state, group, texts, environment.get("env_name"), fps)
    # LIBERO stores what the renderer gave, bottom row first. Published models see that turned by half a circle.
    language = "".join(_parse_json(attributes.get("problem_info")).get("language_instruction") or "").strip('"')
    # Regenerated sets keep the instruction only in the file's name.
    named = re.fullmatch(r"(?:[A-Z_]+SCENE\d+_)?([a-z_]+)_demo\.\w+", posixpath.basename(path))
    if named and not language:
        language = named[1].replace("_", " ")
    upright = attributes.get("macros_image_convention") in ("opencv", b"opencv")
    turn: Literal["half", "mirror"] = "mirror" if upright else "half"
    state = ["obs/ee_states", "obs/gripper_states"]
    texts = (language,) if language else ()
    return Demo("LIBERO", cameras, ["actions"], state, group, texts, None, fps, turn, action_is_next_row)


def _robotwin(folder: SourceFolder, path: str, cameras: dict[str, str]) -> Demo:
    """Describes a RoboTwin demo. It stores only joint positions, so an action is the next frame's position."""
    wordings = f"instructions/{posixpath.basename(path).rpartition('.')[0]}.json"
    texts = _texts(folder.read_json(wordings).get("seen")) if wordings in folder.files else ()
    joints = ["joint_action/vector"]
    return Demo("RoboTwin", cameras, joints, joints, "", texts, _task(folder, path), action_is_next_row=True)


def _robotwin_paired(folder: SourceFolder, path: str, cameras: dict[str, str], datasets: Datasets) -> Demo:
    """Describes a demo in RoboTwin's later layout, which has actions. Its `frequency` is not a frame rate."""
    joints = [f"{side}_{part}_joint_states" for side in ("left", "right") for part in ("arm", "ee")]
    action = [f"action/{joint}" for joint in joints]
    state = [f"state/{joint}" for joint in joints]
    texts = _texts(json.loads(datasets["instructions"][()])) if "instructions" in datasets else ()
    return Demo("RoboTwin", cameras, action, state, "", texts, _task(folder, path))


def _texts(wordings: Any) -> tuple[str, ...]:
    texts = wordings if isinstance(wordings, list) else [wordings]
    return tuple(str(text) for text in texts if text)


def _task(folder: SourceFolder, path: str) -> str | None:
    names = last_names(folder.locate(path), 4)  # TASK/SETTING/data/episode0.hdf5
    return names[0] if len(names) == 4 and names[2] == "data" else None
