"""LeRobot's steps before and after the policy. They only rename cameras, since the server does the rest."""

from typing import Any

from lerobot.processor import (
    AddBatchDimensionProcessorStep,
    PolicyProcessorPipeline,
    RenameObservationsProcessorStep,
    make_policy_processor_pipelines,
)

from lerobot_policy_wamkit.configuration_wamkit import WamkitConfig


def make_wamkit_pre_post_processors(
    config: WamkitConfig, preprocessor_overrides: dict[str, Any] | None = None, **_: Any
) -> tuple[PolicyProcessorPipeline, PolicyProcessorPipeline]:
    """Returns the two pipelines. LeRobot passes its `--rename_map` in `preprocessor_overrides`."""
    renaming = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    steps = [RenameObservationsProcessorStep(**renaming), AddBatchDimensionProcessorStep()]
    return make_policy_processor_pipelines(steps, [])


# LeRobot would otherwise look for saved pipelines at the policy's path.
make_wamkit_pre_post_processors_from_pretrained = make_wamkit_pre_post_processors
