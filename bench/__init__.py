"""jaxreg against its peers, at equal accuracy. docs/benchmarks.md has the method."""

import os

# These slow OpenBLAS, and so the peers. They must go before NumPy is imported.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
