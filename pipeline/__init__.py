"""The model, its training and the policy."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wamkit.pipeline.inference.policy import Observation, Policy

__all__ = ["Observation", "Policy"]


def __getattr__(name: str) -> Any:
    # On demand, since every loader worker and `wam --help` import this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from wamkit.pipeline.inference import policy

    return getattr(policy, name)
