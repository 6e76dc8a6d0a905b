"""Check the family that was given to `jaxreg fit`, or infer one from the target.

Without --family, the first of these that applies decides:

    there is an event column            cox
    there is an exposure                poisson, provided that the target holds counts
    a formula transforms the target     gaussian
    the target has two values           binomial
    the target is text                  multinomial
    the target is numeric               gaussian

In this module, `where` is the SQL condition for the rows that are fitted.
"""

from jaxreg.cli.columns import Columns
from jaxreg.objective.families import family_name
from jaxreg.tables.files.table_file import TableFile
from jaxreg.tables.text import listing

# An exposure multiplies the mean, which needs a log link.
_FAMILIES_WITH_EXPOSURE = ("poisson", "gamma", "negative_binomial")
_FAMILIES = ("gaussian", "binomial", "multinomial", *_FAMILIES_WITH_EXPOSURE, "cox")

# An exact count of distinct values holds them all in memory, so it is made only if an approximate
# count is below this. Any limit that is safely above 2 would do.
_FEW_VALUES = 10


def choose_family(
    given: str | None, file: TableFile, columns: Columns, where: str
) -> tuple[str, str]:
    """Return the family's name, and a sentence that tells the user why it is used."""
    roles = columns.roles
    _check_cox_has_event(given, columns)

    if roles.event:
        sources = f"the times in {roles.target!r} and the events in {roles.event!r}"
        return "cox", f"Using the cox family, with {sources}."

    if given is not None:
        family = _checked_name(given, has_exposure=bool(roles.exposure))
        return family, f"Using the {family} family for the target {roles.target!r}, as given."

    family, reason = _inferred_family(file, columns, where)
    return family, f"Using the {family} family, since the target {roles.target!r} {reason}."


def may_be_overdispersed(family: str, file: TableFile, columns: Columns, where: str) -> bool:
    """Return whether the target may vary more than the family says that it does.

    The Poisson and binomial families fix the variance once the mean is known. Counts and
    proportions need not obey that, but a target of zeros and ones cannot do otherwise.
    """
    if family != "binomial":
        return family == "poisson"

    y = _target_as_number(columns)
    is_proportion = _holds_in_every_row(file, f"{y} BETWEEN 0 AND 1", where)
    return is_proportion and not _holds_in_every_row(file, f"{y} IN (0, 1)", where)


def _check_cox_has_event(given: str | None, columns: Columns) -> None:
    """Raise an error if --family and the presence of an event disagree."""
    formula_has_event = columns.formula is not None and columns.formula.has_time_and_event
    if given is None:
        if formula_has_event:
            raise ValueError("Two columns on the left of --formula need --family cox.")
        return

    is_cox = family_name(given) == "cox"
    has_event = bool(columns.roles.event) or formula_has_event
    if is_cox != has_event:
        raise ValueError("--family cox and --event go together, with the time as --target.")


def _checked_name(given: str, has_exposure: bool) -> str:
    """Return the standard name for the value of --family, if that family can be used."""
    family = family_name(given)
    allowed = _FAMILIES_WITH_EXPOSURE if has_exposure else _FAMILIES
    if family not in allowed:
        condition = " with --exposure" if has_exposure else ""
        raise ValueError(f"--family must be one of {listing(allowed)}{condition}.")
    return str(family)


def _inferred_family(file: TableFile, columns: Columns, where: str) -> tuple[str, str]:
    """Return the family that suits the target, and the fact about the target that decided it."""
    target_sql = columns.sql[columns.roles.target]
    if columns.roles.exposure:
        _check_target_holds_counts(file, columns, where)
        return "poisson", "is a count with an exposure"
    if columns.formula and columns.formula.transforms_target:
        return "gaussian", "is transformed by the formula"
    if _has_two_values(file, target_sql):
        return "binomial", "has two values"
    if file.is_text(target_sql):
        return "multinomial", "is text"
    return "gaussian", "is numeric"


def _has_two_values(file: TableFile, sql: str) -> bool:
    [approximate_count] = file.aggregate(f"approx_count_distinct({sql})")
    if approximate_count >= _FEW_VALUES:
        return False
    [exact_count] = file.aggregate(f"count(DISTINCT {sql})")
    return exact_count == 2


def _check_target_holds_counts(file: TableFile, columns: Columns, where: str) -> None:
    """Raise an error unless the target holds whole numbers, and is not transformed.

    Amounts such as money have exposures too, so an exposure alone does not imply Poisson.
    """
    if columns.formula and columns.formula.transforms_target:
        objection = "the formula transforms the target"
    elif not _holds_in_every_row(file, f"{_target_as_number(columns)} % 1 = 0", where):
        objection = f"{columns.roles.target!r} holds values that are not whole numbers"
    else:
        return
    raise ValueError(
        f"--exposure suggests counts, but {objection}. Pass --family gamma for amounts above 0, "
        "or --family poisson to fit the mean of any that are 0 or more."
    )


def _target_as_number(columns: Columns) -> str:
    """Return SQL for the target as a number, which is NULL where it is not one."""
    return f"try_cast({columns.sql[columns.roles.target]} AS DOUBLE)"


def _holds_in_every_row(file: TableFile, condition: str, where: str) -> bool:
    """Return whether an SQL condition is true, and never NULL, in the rows that are fitted."""
    [holds] = file.aggregate(f"bool_and(coalesce({condition}, false)) FILTER ({where})")
    return holds
