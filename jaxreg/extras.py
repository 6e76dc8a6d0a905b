"""Optional dependencies, which are imported when they are first used.

An "extra" is a named set of them in pyproject.toml, such as `plots` for matplotlib.
"""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import and return a module, or raise an ImportError that says which extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This needs {package}, from the extra jaxreg[{extra}]. "
            f'In a clone of jaxreg, run: pip install ".[{extra}]"'
        ) from error
