"""Optional dependencies, imported when they are first used."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, from the extra jaxreg[{extra}]. "
            f'In a clone of jaxreg, run: pip install ".[{extra}]"'
        ) from error
