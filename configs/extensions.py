"""Finds the classes that extend wamkit: by the name of an entry point, or as `module:Name`.

Only what a user types or installs may be loaded. Never pass a name that was read from a model folder, a shard set or
a download.
"""

import difflib
import inspect
import re
import sys
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import cast

from wamkit.configs.errors import UserError, suggest

REFERENCE = re.compile(r"\w+(\.\w+)*:\w+")

# All that this process has loaded. A Slurm job gets a copy of that code.
loaded: set[EntryPoint] = set()


class ExtensionPoint[T]:
    """One kind of extension, such as training objectives. wamkit's own are entry points in pyproject.toml too.

    Args:
        group: The entry-point group, such as `wamkit.objectives`.
        base: The class that every extension of this kind derives from.
    """

    def __init__(self, group: str, base: type) -> None:
        self.group = group
        self.base = base

    def names(self) -> list[str]:
        """Returns the sorted names of the installed extensions, without importing any."""
        return sorted({point.name for point in _installed(self.group)})

    def load(self, name: str, setting: str) -> type[T]:
        """Imports one extension, and returns its class.

        Args:
            name: An installed extension's name, or `module:Name`. The module may lie in the working directory.
            setting: What the user set to choose it, such as `train.objective`. Errors begin with it.

        Raises:
            UserError: It is unknown, cannot be imported, or is not a complete subclass of `base`.
        """
        choice = f"{setting} {name}" if setting.startswith("--") else f"{setting}={name}"
        point = self._from_reference(name, choice) if ":" in name else self._from_name(name, choice)
        found = _import(point, choice)
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise UserError(f"{choice} should be a subclass of wamkit.{self.base.__name__}")
        if inspect.isabstract(found):
            missing = sorted(vars(found)["__abstractmethods__"])
            raise UserError(f"{choice} must define {' and '.join(missing)}")
        if not point.module.startswith("wamkit."):
            _check_overrides(found, choice)
        loaded.add(point)
        return cast(type[T], found)

    def _from_name(self, name: str, choice: str) -> EntryPoint:
        points = [point for point in _installed(self.group) if point.name == name]
        if len(references := sorted({point.value for point in points})) > 1:
            raise UserError(f"{choice} is registered by several packages; write {' or '.join(references)}")
        if points:
            return points[0]
        if not self.names():
            raise UserError(f"{choice} is unknown, since wamkit's installation is out of date; install it again")
        raise UserError(f"{choice} is unknown; {suggest(name, self.names())} (a class of your own is module:Name)")

    def _from_reference(self, reference: str, choice: str) -> EntryPoint:
        if not REFERENCE.fullmatch(reference) or ".py:" in reference:
            raise UserError(f"{choice} should be module:Name, as in my_lab.losses:SmoothLoss, with no path or .py")
        if reference.startswith("__main__:"):
            raise UserError(f"{choice}: other processes cannot import your script; move the class to a module")
        # Last, so that a file there cannot hide an installed package.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return EntryPoint(reference, reference, self.group)


def _import(point: EntryPoint, choice: str) -> object:
    try:
        module = import_module(point.module)
    except SyntaxError as error:
        raise UserError(f"{choice} cannot be imported: {error.filename}, line {error.lineno}: {error.msg}") from error
    except ImportError as error:
        remedy = "install what is missing, or run from the folder that holds it"
        raise UserError(f"{choice} cannot be imported ({error}); {remedy}") from error
    try:
        return point.load()
    except AttributeError:
        classes = [name for name, _ in inspect.getmembers(module, inspect.isclass)]
        raise UserError(f"{choice}: {point.module} has no {point.attr}; {suggest(point.attr, classes)}") from None


def _check_overrides(cls: type, choice: str) -> None:
    """Refuses a misspelt override, such as `loss` for `losses`, since wamkit's own method would run in its place."""
    ours: dict[str, object] = {}
    theirs: dict[str, object] = {}
    for base in reversed(cls.__mro__):
        members = {name: member for name, member in vars(base).items() if not name.startswith("_")}
        methods = {name: member for name, member in members.items() if inspect.isroutine(member)}
        (ours if base.__module__.startswith("wamkit.") else theirs).update(methods)
    for name, method in theirs.items():
        if isinstance(ours.get(name), classmethod) and inspect.isfunction(method):
            raise UserError(f"{choice} must mark {name} with @classmethod")
        similar = difflib.get_close_matches(name, ours.keys() - theirs.keys(), n=1, cutoff=0.8)
        if similar and name not in ours:
            raise UserError(
                f"{choice} defines {name}, which wamkit never calls; did you mean {similar[0]}? "
                "If it is a helper of your own, begin its name with an underscore"
            )


@cache
def _installed(group: str) -> tuple[EntryPoint, ...]:
    return tuple(entry_points(group=group))
