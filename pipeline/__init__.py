"""The model, and everything that trains it, acts with it and measures it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wamkit.pipeline.inference.policy import Observation, Policy

__all__ = ["Observation", "Policy"]


def __getattr__(name: str) -> Any:
    # These are imported on demand, since every loader worker and `wam --help` import this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from wamkit.pipeline.inference import policy

    return getattr(policy, name)
