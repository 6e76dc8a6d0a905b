"""What formulaic's transforms have learned, such as knots and means, to and from JSON's types.

JSON has no arrays, and no keys other than text. So dicts and arrays are both wrapped with a tag:

    {0: np.array([1.5, 2.5])}   is packed as   {"pairs": [[0, {"array": [1.5, 2.5]}]]}

Model files hold this form.
"""

import numpy as np


def packed(value: object) -> object:
    """Return the value in types that JSON can hold. Tuples become lists."""
    if isinstance(value, dict):
        return {"pairs": [[packed(key), packed(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    if isinstance(value, list | tuple):
        return [packed(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return value


def unpacked(value: object) -> object:
    """Return a fresh copy of the value that was `packed`."""
    match value:
        case {"pairs": pairs}:
            return {key: unpacked(item) for key, item in pairs}
        case {"array": array}:
            return np.array(array)
        case list():
            return [unpacked(item) for item in value]
    return value
