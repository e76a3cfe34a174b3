"""Copies wamkit and the user's extensions for a job, so that later edits and upgrades do not change that job."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import Distribution, distribution
from pathlib import Path
from types import ModuleType

import wamkit
from wamkit.configs import extensions

PACKAGES = ("checkpoints", "client", "configs", "data_prep", "launchers", "pipeline")
SITE_FOLDERS = ("site-packages", "dist-packages")
MAX_COPIED_BYTES = 1 << 20  # An extension's larger files, such as weights or meshes, are linked to.


def copy_code(folder: Path) -> None:
    """Fills `folder`, which a job puts first on its PYTHONPATH, with wamkit and every extension loaded so far."""
    for name in PACKAGES:
        source = import_module(f"wamkit.{name}").__path__[0]
        shutil.copytree(source, folder / "wamkit" / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(wamkit.__file__, folder / "wamkit")
    _copy_entry_points(distribution("wamkit"), folder)

    modules: dict[str, ModuleType] = {}
    for point in extensions.loaded:
        if point.dist:
            _copy_entry_points(point.dist, folder)
        if (package := point.module.partition(".")[0]) != "wamkit":
            modules |= _with_siblings(sys.modules[package])
    for name, module in modules.items():
        for path in _paths_of(module):
            if path.is_dir():
                _copy_package(path, folder / name)
            else:
                shutil.copy(path, folder)
                _link_data_beside(path, folder)


def _copy_entry_points(package: Distribution, folder: Path) -> None:
    """Writes the package's entry points into `folder`, where Python finds them before the installed ones."""
    record = folder / f"{package.name.replace('-', '_')}-{package.version}.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n")
    (record / "entry_points.txt").write_text(package.read_text("entry_points.txt") or "", "utf-8")


def _with_siblings(module: ModuleType) -> dict[str, ModuleType]:
    """Returns a top-level module and, unless it is an installed package, the imported modules that lie beside it."""
    folders = {path.parent for path in _paths_of(module) if path.parent.name not in SITE_FOLDERS}
    found = {module.__name__: module}
    for name, other in list(sys.modules.items()):
        is_top_level = "." not in name and name not in ("wamkit", "__main__", "__mp_main__")
        if is_top_level and any(path.parent in folders for path in _paths_of(other)):
            found[name] = other
    return found


def _paths_of(module: ModuleType) -> Iterator[Path]:
    """Yields a package's folders, or a plain module's file."""
    spec = getattr(module, "__spec__", None)
    if spec and spec.submodule_search_locations:
        yield from (Path(folder).absolute() for folder in spec.submodule_search_locations)
    elif spec and spec.has_location:
        yield Path(spec.origin).absolute()


def _link_data_beside(module: Path, folder: Path) -> None:
    """A plain module may open files beside its own `__file__`, which in a job is the copy in `folder`."""
    if module.parent.name in SITE_FOLDERS:
        return
    for path in module.parent.iterdir():
        # Anything importable would hide an installed package of the same name.
        is_importable = path.suffix in (".py", ".so") or any(path.glob("*.py"))
        is_data = not (is_importable or path.name.startswith((".", "__")) or path.name.endswith("-info"))
        if is_data and not os.path.lexists(folder / path.name):
            (folder / path.name).symlink_to(path)


def _copy_package(source: Path, target: Path) -> None:
    """Folders without code are linked to, because a lab's package may hold its datasets, or this very job's folder."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        copy = target / path.name
        # Hidden files, such as .env, may hold tokens.
        if path.name.startswith((".", "__pycache__")) or copy.exists():
            continue
        if path.is_dir() and any(path.glob("*.py")):
            _copy_package(path, copy)
        elif path.is_file() and (path.suffix == ".py" or path.stat().st_size <= MAX_COPIED_BYTES):
            shutil.copy(path, copy)
        else:
            copy.symlink_to(path)
