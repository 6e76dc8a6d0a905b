"""Warnings that point at the user's own line."""

import pathlib
import sys
import warnings


def warn(message: str, category: type[Warning]) -> None:
    package, frame, level = str(pathlib.Path(__file__).parents[1]), sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
