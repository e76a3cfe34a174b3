"""Exports to the released `.pt` format, for Fast-WAM's and Simple-WAM's own evaluation scripts."""

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from wamkit.checkpoints.folder import Precision
from wamkit.checkpoints.formats.fastwam import write_fastwam
from wamkit.checkpoints.formats.fastwam_statistics import write_statistics
from wamkit.configs.errors import UserError
from wamkit.configs.spec import ModelSpec
from wamkit.configs.system import storage

WEIGHTS = "model.pt"
STATISTICS = "dataset_stats.json"
SETTINGS = "wamkit.yaml"


def export_fastwam(
    out: str, spec: ModelSpec, tensors: Mapping[str, Tensor], precision: Precision, step: int | None
) -> str:
    """Writes a model as Fast-WAM's checkpoint and statistics, with the settings that `wam import` needs to read it.

    Args:
        out: A new or empty folder.
        spec: All that acting needs besides the weights. Its normalising is `minmax` or `meanstd`.
        tensors: The weights by name.
        precision: The type to store them in.
        step: The training step that the file records.

    Returns:
        Text that tells the user which repository runs the model, and with which settings.
    """
    if unknown := _unknown_features(spec):
        raise UserError(f"neither Fast-WAM nor Simple-WAM has {' or '.join(unknown)}; export a model folder instead")
    if any(not name.endswith(".partial") for name in storage.list_names(out)):
        raise UserError(f"{out} is not empty; give a new or empty folder")
    advice = _how_to_run(spec, storage.absolute(out))  # Their scripts run from another folder.
    # The weights appear last, so they are never there without the rest.
    with storage.writing(storage.join(out, WEIGHTS)) as path:
        write_fastwam(path, tensors, precision, step)
        write_statistics(storage.join(out, STATISTICS), spec.scaling.action, spec.scaling.state)
        settings = json.dumps(_settings(spec), indent=1, ensure_ascii=False)
        storage.write_bytes(storage.join(out, SETTINGS), settings.encode())
    return advice


def _unknown_features(spec: ModelSpec) -> list[str]:
    """Returns what the model uses and their scripts know nothing of. They would load it, and act wrongly."""
    inputs = spec.inputs
    is_used = {
        f"model.future={spec.architecture.future}": spec.architecture.future != "noise",
        "data.relative_actions": spec.scaling.relative is not None,
        "latents padded to the size of another robot's image": inputs.canvas not in (None, inputs.image_size),
    }
    return [feature for feature, used in is_used.items() if used]


def _settings(spec: ModelSpec) -> dict[str, Any]:
    inputs = spec.inputs.model_dump(include={"tiles", "fps", "prompt", "text_len"})
    if spec.inputs.model_dump(include=set(spec.inputs.window)):  # It is empty for the default window.
        inputs |= spec.inputs.window
    inputs |= spec.inputs.model_dump(include={"action_names", "state_names"}, exclude_defaults=True)
    return {
        "prepare": inputs | {"encoders": spec.inputs.encoders.name},
        "data": {"normalization": spec.scaling.mode, "protocol": "paper" if spec.scaling.as_released else "default"},
        "model": spec.architecture.model_dump(exclude_none=True),
    }


def _how_to_run(spec: ModelSpec, out: str) -> str:
    architecture = spec.architecture
    video_steps = architecture.row.video_steps
    warning = ""
    paradigm_settings = []
    if not architecture.row.sees_future:
        runner = "yuantianyuan01/FastWAM, with a task named *_uncond_*"
    elif video_steps == architecture.action_steps:
        runner = "yuantianyuan01/FastWAM, with a task named *_joint_*"
    elif video_steps == 1:
        runner = "LeapLabTHU/Simple-WAM, with a task named *_joint_*"
        paradigm_settings = ["EVALUATION.freeze_future_video_noise=true"]
        warning = "Fast-WAM would load this model without complaint and sample it wrongly.\n"
    else:
        return f"Neither Fast-WAM nor Simple-WAM samples with model.video_steps={video_steps}; only wamkit does."
    if not architecture.round_times:
        warning += "That code rounds its times to bf16 and this model's were not, which moves the actions a little.\n"
    if spec.inputs.encoders.name == "tiny":
        warning += "Only wamkit has the `tiny` encoders that this model reads.\n"
    settings = [
        f"ckpt={storage.join(out, WEIGHTS)}",
        f"EVALUATION.dataset_stats_path={storage.join(out, STATISTICS)}",
        f"EVALUATION.num_inference_steps={architecture.action_steps}",
        *paradigm_settings,
        f"model.video_scheduler.infer_shift={architecture.video_shift}",
        f"model.action_scheduler.infer_shift={architecture.action_shift}",
        f"data.train.processor.norm_default_mode={'min/max' if spec.scaling.mode == 'minmax' else 'z-score'}",
    ]
    listing = "".join(f"  {setting}\n" for setting in settings)
    return (
        f"Run it in {runner} and:\n{listing}{warning}"
        "The RoboTwin script ignores model.* and data.* on its command line: put those in the task's YAML file.\n"
        f"That task's cameras, sizes, window and prompt must be those in {SETTINGS}."
    )
