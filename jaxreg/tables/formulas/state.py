"""What formulaic's transforms have learned, such as knots, to and from JSON's types."""

import numpy as np


def packed(value: object) -> object:
    """JSON has neither arrays nor keys that are numbers, so both are marked."""
    if isinstance(value, dict):
        return {"pairs": [[packed(key), packed(item)] for key, item in value.items()]}
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    if isinstance(value, list | tuple):
        return [packed(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def unpacked(value: object) -> object:
    match value:
        case {"pairs": pairs}:
            return {key: unpacked(item) for key, item in pairs}
        case {"array": array}:
            return np.array(array)
        case list():
            return [unpacked(item) for item in value]
    return value
