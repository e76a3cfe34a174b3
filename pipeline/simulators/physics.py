"""Importing MuJoCo and checking its physics, which every built-in simulator needs."""

import os
import sys
from typing import Any

from wamkit.configs.errors import UserError


def import_mujoco() -> Any:
    """Chooses a renderer, and returns the `mujoco` module. It must be called before a simulator is imported."""
    if sys.platform == "linux":
        # MuJoCo reads this on import. Software rendering needs neither a display nor a GPU.
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    try:
        import mujoco

        # Without the library MuJoCo may still import, and fail later with tracebacks from its destructors.
        if os.environ.get("MUJOCO_GL") == "osmesa" and not mujoco.osmesa.osmesa.OSMesaCreateContextExt:
            raise OSError("the OSMesa library was not found")
    except ModuleNotFoundError:
        raise
    except (ImportError, AttributeError, OSError, RuntimeError) as error:  # PyOpenGL fails in all these ways.
        raise opengl_error(error) from error
    return mujoco


def opengl_error(error: Exception) -> UserError:
    """Returns the error that tells a user how to get a renderer, given the `error` that MuJoCo raised."""
    return UserError(
        f"MuJoCo cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} ({error}); "
        "install OSMesa (apt install libosmesa6) and leave MUJOCO_GL unset, or set MUJOCO_GL=egl on a GPU machine"
    )


def require_stable(data: Any) -> None:
    """Raises `FloatingPointError` if the simulation in `data` has blown up.

    MuJoCo itself only warns, and goes on from the scene's default pose.
    """
    from mujoco import mjtWarning

    kinds = (mjtWarning.mjWARN_BADQPOS, mjtWarning.mjWARN_BADQVEL, mjtWarning.mjWARN_BADQACC)
    if any(data.warning[kind].number for kind in kinds):
        raise FloatingPointError("the simulation became unstable")
