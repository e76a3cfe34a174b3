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
    from wamkit.configs.load import load_settings as load_settings
    from wamkit.configs.settings import Settings as Settings
    from wamkit.configs.system.signals import Interrupted as Interrupted
    from wamkit.data_prep.shards.dataset import Dataset as Dataset
    from wamkit.data_prep.sources.base import SourceReader as SourceReader
    from wamkit.data_prep.sources.episodes import BrokenEpisode as BrokenEpisode
    from wamkit.data_prep.sources.episodes import EpisodeRows as EpisodeRows
    from wamkit.data_prep.sources.episodes import FrameRequest as FrameRequest
    from wamkit.data_prep.sources.episodes import SourceEpisode as SourceEpisode
    from wamkit.data_prep.sources.folder import SourceFolder as SourceFolder
    from wamkit.launchers.workflows.distilling import distill as distill
    from wamkit.launchers.workflows.evaluation import evaluate as evaluate
    from wamkit.launchers.workflows.exporting import export as export
    from wamkit.launchers.workflows.preparation import prepare as prepare
    from wamkit.launchers.workflows.training import train as train
    from wamkit.pipeline.evaluation.benchmark import Benchmark as Benchmark
    from wamkit.pipeline.evaluation.simulator import Episode as Episode
    from wamkit.pipeline.evaluation.simulator import Scene as Scene
    from wamkit.pipeline.evaluation.simulator import Simulator as Simulator
    from wamkit.pipeline.inference.observation import Observation as Observation
    from wamkit.pipeline.inference.policy import Policy as Policy
    from wamkit.pipeline.inference.presets import ServePreset as ServePreset
    from wamkit.pipeline.model.batch import Batch as Batch
    from wamkit.pipeline.model.batch import Noise as Noise
    from wamkit.pipeline.model.loss import FlowLoss as FlowLoss
    from wamkit.pipeline.model.loss import FlowOutput as FlowOutput
    from wamkit.pipeline.model.objective import Objective as Objective
    from wamkit.pipeline.training.callback import Callback as Callback

    __version__: str

_EXPORTS = {
    "configs.errors": ["UserError"],
    "configs.load": ["load_settings"],
    "configs.settings": ["Settings"],
    "configs.system.signals": ["Interrupted"],
    "data_prep.shards.dataset": ["Dataset"],
    "data_prep.sources.base": ["SourceReader"],
    "data_prep.sources.episodes": ["BrokenEpisode", "EpisodeRows", "FrameRequest", "SourceEpisode"],
    "data_prep.sources.folder": ["SourceFolder"],
    "launchers.workflows.distilling": ["distill"],
    "launchers.workflows.evaluation": ["evaluate"],
    "launchers.workflows.exporting": ["export"],
    "launchers.workflows.preparation": ["prepare"],
    "launchers.workflows.training": ["train"],
    "pipeline.evaluation.benchmark": ["Benchmark"],
    "pipeline.evaluation.simulator": ["Episode", "Scene", "Simulator"],
    "pipeline.inference.observation": ["Observation"],
    "pipeline.inference.policy": ["Policy"],
    "pipeline.inference.presets": ["ServePreset"],
    "pipeline.model.batch": ["Batch", "Noise"],
    "pipeline.model.loss": ["FlowLoss", "FlowOutput"],
    "pipeline.model.objective": ["Objective"],
    "pipeline.training.callback": ["Callback"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:  # A type checker should report an unknown name, which `__getattr__` would hide from it.
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("wamkit")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"wamkit.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
