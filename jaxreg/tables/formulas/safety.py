"""Whether a factor's expression is safe to evaluate, even if it comes from a stranger's model file.

formulaic evaluates a factor as Python, so a formula could run any code. A model file and the
command line therefore accept only "listed" expressions, which are built by this grammar:

    value     a column, a number, -value, +value, ~value,
              value (+ - * / // % ** & |) value,
              argument (== != < <= > >=) argument,
              a call of one of `transforms.FUNCTIONS`, on a value and any further arguments
    argument  a value, plain text, None, a list or tuple of arguments,
              one of `transforms.CONTRASTS`, or a call of one

Anything else is refused. A few further rules keep an expression from taking very much time or
memory. Nothing here evaluates an expression.
"""

import ast
import math
import re
from collections.abc import Collection

from jaxreg.tables.formulas.expressions import (
    ARITHMETIC_OPERATORS,
    LOGICAL_OPERATORS,
    function_of,
    name_of,
    syntax_tree,
)
from jaxreg.tables.formulas.transforms import CONTRASTS, FUNCTIONS, SIZED

_BINARY_OPERATORS = ARITHMETIC_OPERATORS + LOGICAL_OPERATORS
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
# The greatest df or degree of a spline or a polynomial. The exact value is a tuning choice.
_MAX_DEGREE = 1000
# Text with no quote, backtick or backslash, such as "New York". formulaic pastes a call's text into
# code, inside quotes, and those characters could break out of the quotes.
_PLAIN_TEXT = r"[^\"'`\\]*"


def is_listed(expression: str, columns: Collection[str]) -> bool:
    """Return whether it is made only of these columns, numbers, operators and listed functions."""
    try:
        return _is_value(syntax_tree(expression), columns)
    except (SyntaxError, ValueError, RecursionError):
        return False


def _is_value(node: ast.expr, columns: Collection[str]) -> bool:
    """Return whether the node is a `value` in the grammar above."""
    match node:
        case ast.Name():
            return name_of(node) in columns
        case ast.Constant(value=int() | float()):
            return True
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Invert(), operand=operand):
            return _is_value(operand, columns)
        case ast.BinOp(op=ast.Pow()) if not _has_column(node, columns):
            # Python computes a power of integers exactly, so 9 ** 9 ** 9 would take for ever.
            return False
        case ast.BinOp(left=left, op=op, right=right) if isinstance(op, _BINARY_OPERATORS):
            return _is_value(left, columns) and _is_value(right, columns)
        case ast.Compare(left=left, ops=[op], comparators=[right]) if isinstance(op, _COMPARISONS):
            return _is_argument(left, columns) and _is_argument(right, columns)
        case ast.Call():
            return _is_call(node, FUNCTIONS, columns)
    return False


def _is_argument(node: ast.expr, columns: Collection[str]) -> bool:
    """Return whether the node is an `argument` in the grammar above."""
    match node:
        case ast.Constant(value=str() as text):
            return bool(re.fullmatch(_PLAIN_TEXT, text)) and text.isprintable()
        case ast.Constant(value=None):
            return True
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return all(_is_argument(item, columns) for item in items)
        case ast.Attribute():
            return ast.unparse(node) in CONTRASTS
        case ast.Call() if _is_call(node, CONTRASTS, columns):
            return True
    return _is_value(node, columns)


def _is_call(call: ast.Call, functions: Collection[str], columns: Collection[str]) -> bool:
    """Return whether the node calls one of `functions`, with safe arguments."""
    name = function_of(call)
    if name not in functions:
        return False

    # I() and C() return their data. Were that text or a list, `I('a') * 9999999999` could fill the
    # memory.
    if name in FUNCTIONS and not all(_is_value(data, columns) for data in _data_arguments(call)):
        return False
    if name in SIZED and not _has_modest_size(call, columns):
        return False

    # A keyword without a name is `**mapping`. One such as `_state` is private to formulaic.
    if not all(keyword.arg and not keyword.arg.startswith("_") for keyword in call.keywords):
        return False

    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return all(_is_argument(argument, columns) for argument in arguments)


def _data_arguments(call: ast.Call) -> list[ast.expr]:
    """Return what a call transforms: its first argument, or the keyword that names the same."""
    by_keyword = [keyword.value for keyword in call.keywords if keyword.arg in ("data", "x")]
    return [*call.args[:1], *by_keyword]


def _has_column(node: ast.AST, columns: Collection[str]) -> bool:
    """Return whether the node evaluates to an array over the rows, and not to a constant."""
    match node:
        case ast.Name():
            return name_of(node) in columns
        case ast.Call():
            return any(_has_column(data, columns) for data in _data_arguments(node))
        case ast.BinOp() | ast.UnaryOp():
            return any(_has_column(part, columns) for part in ast.iter_child_nodes(node))
        case ast.Compare(left=left, comparators=[right]):
            return _has_column(left, columns) or _has_column(right, columns)
    return False


def _has_modest_size(call: ast.Call, columns: Collection[str]) -> bool:
    """Return whether each constant that may be a df or a degree is at most `_MAX_DEGREE`."""
    by_keyword = [keyword.value for keyword in call.keywords if keyword.arg in ("df", "degree")]
    # A list or a tuple holds knots, and not a size.
    by_position = [arg for arg in call.args[1:] if not isinstance(arg, ast.List | ast.Tuple)]

    for size in by_keyword + by_position:
        if not _has_column(size, columns) and _upper_bound(size) > _MAX_DEGREE:
            return False
    return True


def _upper_bound(constant: ast.expr) -> int:
    """Return a bound on an expression of integers, such as `30 * 30 + 5`, without evaluating it.

    Neither a + b nor a * b exceeds (|a| + 1) (|b| + 1) - 1, and so on for more integers.
    """
    values = [getattr(node, "value", None) for node in ast.walk(constant)]
    return math.prod(abs(value) + 1 for value in values if isinstance(value, int)) - 1
