"""The container of a model file: a zip of one JSON document, the header, and named NumPy arrays.

Nothing in it is pickled, so opening a file runs no code. This module knows nothing of models:
`storage.py` decides what goes in, and docs/model-file.md describes the format.
"""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from jaxreg.tables.text import printable

VERSION = 4  # The format that is written. All earlier formats can be read.
Header: TypeAlias = dict[str, Any]  # A JSON object.

# zlib's quickest level. The higher levels trade time for a smaller file.
_COMPRESSION_LEVEL = 1

# What the zip, JSON and NumPy readers, or the making of a model, may raise on a damaged file.
_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, EOFError, OSError,
    RuntimeError, AttributeError, IndexError, AssertionError, SyntaxError, OverflowError,
)  # fmt: skip


class Contents(NamedTuple):
    """All that a model file holds."""

    header: Header
    arrays: dict[str, np.ndarray]


class Refusal(ValueError):
    """The file is not damaged, but cannot be opened as asked. The user sees this very message."""


def write(stream: BinaryIO, contents: Contents) -> None:
    """Write the contents, adding to the header the format's version and the arrays' names."""
    header = {
        "format": "jaxreg",
        "version": VERSION,
        **contents.header,
        "arrays": list(contents.arrays),
    }
    with zipfile.ZipFile(
        stream, "w", zipfile.ZIP_DEFLATED, compresslevel=_COMPRESSION_LEVEL
    ) as file:
        file.writestr("model.json", json.dumps(header, indent=1))
        for name, array in contents.arrays.items():
            # A member's size is not known beforehand, and only zip64 lets it pass 2 GiB.
            with file.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


@contextmanager
def reading(stream: BinaryIO, source: str) -> Iterator[Contents]:
    """Yield a file's contents, and report an error in the `with` block as damage to the file.

    `source` is what the message calls the file. Only a `Refusal` keeps its own message.
    """
    try:
        with zipfile.ZipFile(stream) as file:
            yield _read(file)
    except Refusal as error:
        raise ValueError(str(error)) from None
    except _SIGNS_OF_DAMAGE as error:
        raise ValueError(
            f"{source} is damaged, or is not a jaxreg model file ({printable(error)}). "
            "Check that the path is the model's. If it is, restore it from a copy, or save the "
            "model again."
        ) from error


def _read(file: zipfile.ZipFile) -> Contents:
    """Return the contents, after checking the zip's checksums and the format's version."""
    header = json.loads(file.read("model.json"))
    if header["format"] != "jaxreg" or file.testzip() is not None:
        raise ValueError("its contents fail their checks")
    if header["version"] > VERSION:
        raise Refusal(
            f"This model file has format version {header['version']}, which is newer than the "
            f"version {VERSION} that this jaxreg reads. Upgrade jaxreg."
        )

    arrays = {}
    for name in header["arrays"]:
        array = np.lib.format.read_array(file.open(f"{name}.npy"), allow_pickle=False)
        arrays[name] = array[()]  # This makes a scalar of an array with no axes.
    return Contents(header=header, arrays=arrays)
