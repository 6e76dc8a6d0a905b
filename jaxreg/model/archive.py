"""The model file: a zip of one JSON document and NumPy arrays. See docs/model-file.md."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from jaxreg.tables.text import printable

VERSION = 4
Header: TypeAlias = dict[str, Any]  # JSON


class Contents(NamedTuple):
    header: Header
    arrays: dict[str, np.ndarray]


class Refusal(ValueError):
    """A sound file that cannot be opened as asked."""


def write(stream: BinaryIO, contents: Contents) -> None:
    header = {"format": "jaxreg", "version": VERSION, **contents.header}
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("model.json", json.dumps(header | {"arrays": [*contents.arrays]}, indent=1))
        for name, array in contents.arrays.items():
            with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def _read(file: zipfile.ZipFile) -> Contents:
    header = json.loads(file.read("model.json"))
    if header["format"] != "jaxreg" or file.testzip() is not None:
        raise ValueError("its contents fail their checks")
    if header["version"] > VERSION:
        raise Refusal(
            f"This model file has format version {header['version']}, which is newer than the "
            f"version {VERSION} that this jaxreg reads. Upgrade jaxreg."
        )
    # [()] makes a scalar of an array with no axes.
    arrays = {
        name: np.lib.format.read_array(file.open(f"{name}.npy"), allow_pickle=False)[()]
        for name in header["arrays"]
    }
    return Contents(header=header, arrays=arrays)


@contextmanager
def reading(stream: BinaryIO, name: str) -> Iterator[Contents]:
    """The contents. Whatever goes wrong in making a model of them is put down to damage."""
    try:
        with zipfile.ZipFile(stream) as file:
            yield _read(file)
    except Refusal as error:
        raise ValueError(str(error)) from None
    except (
        zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError, OSError,
        RuntimeError, AttributeError, IndexError, AssertionError, SyntaxError, OverflowError,
    ) as error:  # fmt: skip
        raise ValueError(
            f"{name} is damaged, or is not a jaxreg model file ({printable(error)}). "
            "Restore it from a copy, or save the model again."
        ) from error
