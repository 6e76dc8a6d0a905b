"""Warnings that point at the user's line of code, however deep in the package they are issued."""

import os
import pathlib
import sys
import warnings
from types import FrameType

# The separator keeps a user's folder, such as jaxreg_demo, from counting as the package.
_PACKAGE_FOLDER = str(pathlib.Path(__file__).parent) + os.sep


class ConvergenceWarning(UserWarning):
    """The result may not be the answer that was asked for. The text says why."""


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Issue a warning as if from the line at which the user called the package."""
    _, level = users_frame()
    warnings.warn(message, category, stacklevel=level)


def users_frame() -> tuple[FrameType, int]:
    """Return the nearest stack frame outside the package, and its level.

    The level is counted as `stacklevel` is in `warnings.warn`: the caller of this function is 1.
    """
    frame = sys._getframe(1)
    level = 1
    while frame.f_back is not None and _is_internal(frame):
        frame = frame.f_back
        level += 1
    return frame, level


def _is_internal(frame: FrameType) -> bool:
    if frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        return True
    # The fit calls enter context managers, which puts contextlib between the package's frames.
    return frame.f_globals.get("__name__") == "contextlib"
