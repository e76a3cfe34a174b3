"""Loads the objective and the callbacks that a run's settings name, and refuses those that could not work."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import Tensor, nn

from wamkit.configs.errors import UserError, format_list, suggest
from wamkit.configs.settings import Settings
from wamkit.pipeline.model.objective import OBJECTIVES, Objective
from wamkit.pipeline.training.callback import CALLBACKS, Callback

BUILT_IN_CALLBACKS = ("wandb", "pictures", "progress")
HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
UNTRAINED = "would be neither trained nor saved; freeze them with requires_grad_(False), or leave them out"


def check_extensions(settings: Settings) -> None:
    """Imports and checks the run's objective and callbacks. Call it before anything is queued or any weight is read.

    Raises:
        UserError: One of them is unknown or faulty, or `train.objective_args` does not suit the objective.
    """
    load_objective(settings)
    load_callbacks(settings)


def load_objective(settings: Settings) -> Objective:
    """Returns the objective that `train.objective` names, made with `train.objective_args` but not yet set up."""
    choice = f"train.objective={settings.train.objective}"
    cls = OBJECTIVES.load(settings.train.objective, "train.objective")
    arguments = _checked_arguments(cls, settings.train.objective_args, choice)
    try:
        objective = cls(settings.model.architecture, **arguments)
    except Exception as error:
        raise UserError(f"{choice} cannot be made ({type(error).__name__}: {error})") from error
    if not hasattr(objective, "architecture"):
        raise UserError(f"{choice} must call super().__init__(architecture) in its __init__")
    refuse_trainable_attributes(objective, choice)
    return objective


def load_callbacks(settings: Settings) -> dict[str, type[Callback]]:
    """Returns the classes of the built-in callbacks and then those of `train.callbacks`, by name."""
    classes: dict[str, type[Callback]] = {}
    for name in (*BUILT_IN_CALLBACKS, *settings.train.callbacks):
        cls = CALLBACKS.load(name, "train.callbacks")
        _check_hooks(cls, f"train.callbacks={name}")
        if cls not in classes.values():
            classes[name] = cls
    return classes


def refuse_trainable_attributes(objective: Objective, choice: str) -> None:
    """Raises a UserError, which begins with `choice`, if `objective` holds a tensor that needs gradients."""
    names = [name for name, value in vars(objective).items() if any(t.requires_grad for t in _tensors_in(value))]
    if names:
        raise UserError(f"{choice} has trainable parameters of its own, in {format_list(names)}. They {UNTRAINED}")


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _checked_arguments(cls: type[Objective], arguments: dict[str, Any], choice: str) -> dict[str, Any]:
    """Returns `arguments`, each converted to the type with which the constructor of `cls` annotates it."""
    try:
        signature = inspect.signature(cls, eval_str=True)
    except NameError:  # An annotation names something that is imported only for type checkers.
        signature = inspect.signature(cls)
    parameters = list(signature.parameters.values())[1:]  # The first one is the architecture.
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)

    unknown = [name for name in arguments if name not in named]
    if unknown and not takes_any:
        remedy = suggest(unknown[0], named) if named else "it takes none"
        raise UserError(f"train.objective_args: {choice} has no argument {unknown[0]}; {remedy}")
    missing = [name for name, p in named.items() if p.default is p.empty and name not in arguments]
    if missing:
        example = ", ".join(f"{name}: VALUE" for name in missing)
        raise UserError(f"{choice} needs {format_list(missing)}; give 'train.objective_args={{{example}}}'")
    return arguments | {name: _converted(arguments[name], p) for name, p in named.items() if name in arguments}


def _converted(value: Any, parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    if annotation is parameter.empty or isinstance(annotation, str):
        return value
    # The type is wrapped in a list, because pydantic refuses a config beside a type that has its own.
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return TypeAdapter(list[annotation], config=config).validate_python([value])[0]  # type: ignore[valid-type]
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise UserError(f"train.objective_args: {parameter.name} cannot be {value!r} ({cause})") from None


def _check_hooks(cls: type[Callback], choice: str) -> None:
    """Refuses a misspelt hook, which would never run, and wrong arguments, which might fail only hours into a run."""
    try:
        inspect.signature(cls).bind()
    except TypeError as error:
        raise UserError(f"{choice} must be constructible without arguments ({error})") from None
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("on_"):
            continue
        if name not in HOOKS:
            raise UserError(f"{choice} defines {name}, which is not a hook; {suggest(name, HOOKS)}")
        expected = list(inspect.signature(getattr(Callback, name)).parameters)
        try:
            inspect.signature(method).bind(*expected)
        except TypeError:
            raise UserError(f"{choice} must define {name} as {name}({', '.join(expected)})") from None
