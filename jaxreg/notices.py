"""The package's warnings, which point at the user's own line and not at ours."""

from jaxreg.objective import notices


class ConvergenceWarning(UserWarning):
    """The result may not be the answer that was asked for. The text says why."""


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    notices.warn(message, category)
