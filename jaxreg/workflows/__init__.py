"""Host code: checked inputs in, NumPy results and plain messages out."""

from jaxreg.workflows import pickles  # noqa: F401
