"""With BENCH_BRIEF=1, a benchmark only shows that it runs. Its times then mean nothing.

This is a variable of the environment, so that worker processes inherit it.
"""

import os
from typing import TypeVar

T = TypeVar("T")


def usually(full: T, *, brief: T) -> T:
    """A size or a count. A brief size should be large enough to take the full one's route."""
    return brief if os.environ.get("BENCH_BRIEF") == "1" else full
