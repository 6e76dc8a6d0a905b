"""Text that stands for something other than a label: a number, a spreadsheet's error, a total.

One stray cell, such as "n.a." or "12%", turns a column of numbers into text. Taken for categories,
that column would get an indicator for each number, and the fit would be wrong without any error.
Frames (`survey.py`) and files (`files/cells.py`) guard against that with the same rules, which are
here. Each pattern is matched against a whole cell. `NUMBER` is also run by DuckDB.
"""

# A number as a person might type it: "12", "-1,234.5", "$ 3", "(40)", "1e-3" or "15%".
NUMBER = (
    r"\s*[-+(]?"  # a sign, or the bracket that accountants write for a minus
    r"[$€£¥]?\s?-?"  # a currency, which the minus may follow
    r"(\d[\d.,]*|[.,]\d+)"  # digits, with any points and commas
    r"([eE][-+]?\d+)?"  # an exponent
    r"\s?[%$€£¥)]?\s*"  # a unit, or the closing bracket
)

# What a spreadsheet shows in a cell whose formula failed, such as "#DIV/0!" or "#NAME?".
ERROR_CELL = r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)"

# The label of a summary row, in any letter case: "Total", "Grand total", "Subtotals:" or "Mean".
TOTAL_LABEL = r"(grand |sub)?(totals?|sum|average|mean):?"

# The next three values are tuning choices. Each trades columns of numbers that go unnoticed against
# real categories that are refused until the user declares them.

# A text column is taken for a quantity, such as numbers or dates, if this share of its cells or
# more look like that quantity.
MIN_QUANTITY_SHARE = 0.8
# A column of numbers is expected to mark its gaps in at most this many ways.
MAX_GAP_MARKS = 3
# Up to this many distinct numbers may be codes that stand beside words, as in 1, 2, 3 and "more".
_MAX_NUMERIC_CODES = 10


def holds_numbers(number_share: float, distinct_numbers: int, words: list[str]) -> bool:
    """Return whether a text column is really numbers with marks for gaps.

    `number_share` is the share of its cells that are numbers, and `words` are the distinct values
    of the other cells.
    """
    if number_share >= MIN_QUANTITY_SHARE:
        return True
    if distinct_numbers == 0 or len(words) > MAX_GAP_MARKS:
        return False

    only_punctuation = not any(char.isalnum() for char in "".join(words))
    return distinct_numbers > _MAX_NUMERIC_CODES or only_punctuation
