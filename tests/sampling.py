"""A fixed sample of the tests, for runs in which each test costs more than usual."""

import zlib
from itertools import groupby


def sample(items, share):
    """About that share of each file's quick tests, and at least one. The same ones every time."""
    picked = []
    for _, tests in groupby(items, key=lambda item: item.path):
        quick = [item for item in tests if not item.get_closest_marker("slow")]
        quick.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        picked += quick[: max(round(share * len(quick)), 1)]
    return picked
