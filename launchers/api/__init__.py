"""wamkit trains world action models: from robot demos and video to a policy.

    settings = wamkit.load_settings("tiny", {"data.shards": "shards", "run.dir": "run"})
    wamkit.prepare("demos", "shards", settings)
    wamkit.train(settings)
    policy = wamkit.Policy.from_pretrained(wamkit.export("run", "model"))

This folder is installed as the package `wamkit` itself. Each name is imported when it is first used, so that
`import wamkit` takes no time.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wamkit.configs.errors import UserError as UserError
    from wamkit.pipeline.inference.policy import Policy as Policy

_MODULES = {
    "Policy": "pipeline.inference.policy",
    "UserError": "configs.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"wamkit.{_MODULES[name]}"), name)
