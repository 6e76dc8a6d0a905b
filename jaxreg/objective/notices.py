"""Warnings that point at the user's own line."""

import pathlib
import sys
import warnings
from types import FrameType

_PACKAGE = str(pathlib.Path(__file__).parents[1])


def users_frame() -> tuple[FrameType, int]:
    """The nearest caller outside the package, and how far it is above this one's."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and _is_ours(frame):
        frame, level = frame.f_back, level + 1
    return frame, level


def _is_ours(frame: FrameType) -> bool:
    """The fit calls enter their context managers through contextlib."""
    return (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__") == "contextlib"
    )


def warn(message: str, category: type[Warning]) -> None:
    warnings.warn(message, category, stacklevel=users_frame()[1])
