"""A formula's operators: R's spellings of them, and uses that were probably meant as arithmetic.

Outside a call, the operators of a formula combine terms, and compute nothing:

    a + b      both terms               a * b           a + b + a:b
    a - b      a, without the term b    a / b           a + a:b, that is, b nested in a
    a:b        their product            (a + b) ** 2    a + b + a:b

So "y ~ x ** 2" is just "y ~ x", and would be fitted without complaint. This module refuses such
formulas, and points to I(), inside which the operators are arithmetic.
"""

import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from jaxreg.extras import require

# Anything in backticks or quotes: `net income`, 'a^b' or "a.b".
_QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""
# A name with dots, as R allows. It matches "ph.karno", but nothing in "1.5" or in "np.log(x)".
_DOTTED_NAME = (
    r"(?<![\w.])"  # It does not start inside a longer name or number.
    r"[^\W\d]\w*"  # Its first part does not start with a digit.
    r"(?:\.+\w+)+"  # Further parts follow, after dots.
    r"(?![\w.]|\s*\()"  # It ends there, and is not called.
)

_INTERCEPT_SYMBOLS = ("0", "1")
_SELF_CROSSING = "is the interaction of a term with itself, which is just that term"


def from_r_syntax(text: str, columns: Collection[str] | None) -> str:
    """Return the formula with ** for R's ^, and with backticks around columns such as ph.karno.

    If `columns` is None, any dotted name is taken for a column unless it starts with np. or contr.
    """

    def translated(match: re.Match[str]) -> str:
        word = match[0]
        if word == "^":
            return "**"
        if re.fullmatch(_QUOTED, word):
            return word
        is_column = not word.startswith(("np.", "contr.")) if columns is None else word in columns
        return f"`{word}`" if is_column else word

    # Quoted text is matched only so that nothing inside it is changed.
    return re.sub(rf"{_QUOTED}|\^|{_DOTTED_NAME}", translated, text)


class _Node(NamedTuple):
    """A node of a formula's syntax tree: an operator and its operands, or a leaf with none."""

    symbol: str  # the operator, or for a leaf the text of a name, a call or a number
    operands: list["_Node"]

    @classmethod
    def from_formulaic(cls, node: object) -> "_Node":
        if hasattr(node, "operator") and hasattr(node, "args"):
            return cls(node.operator.symbol, [cls.from_formulaic(arg) for arg in node.args])
        return cls(str(node), [])

    @property
    def is_leaf(self) -> bool:
        return not self.operands

    def walk(self) -> Iterator["_Node"]:
        """Yield this node and all those below it."""
        yield self
        for operand in self.operands:
            yield from operand.walk()

    @property
    def leaves(self) -> list[str]:
        """The text of each leaf, apart from the 1 and the 0 that add and remove the intercept."""
        symbols = (node.symbol for node in self.walk() if node.is_leaf)
        return [symbol for symbol in symbols if symbol not in _INTERCEPT_SYMBOLS]

    @property
    def factors(self) -> set[str]:
        """The leaves that the node multiplies together: a and b in `a * b:(c + d)`."""
        if self.symbol in ("*", ":"):
            return set().union(*(operand.factors for operand in self.operands))
        return {self.symbol} if self.is_leaf else set()


def _syntax_tree(text: str) -> _Node:
    parser = require("formulaic.parser", "formulas").DefaultFormulaParser()
    return _Node.from_formulaic(parser.get_ast(text))


def refuse_arithmetic(text: str) -> None:
    """Raise an error for an operator that makes no sense as a way of combining terms.

    `text` is as the user wrote it, before `from_r_syntax`.
    """
    tree = _syntax_tree(text)
    if tree.symbol == "~" and len(tree.operands) == 2:
        _check_left_side(tree.operands[0])

    # In a formula, "." means all the other columns. So ".**2", ".:." and ". - x" are allowed.
    for node in tree.walk():
        match node:
            # x ** 2
            case _Node("**" | "^", [base, _]):
                if len(base.leaves) == 1 and base.leaves != ["."]:
                    raise _arithmetic_error(node, _SELF_CROSSING)

            # x * x
            case _Node("*" | ":", [left, right]):
                if (left.factors & right.factors) - {"."}:
                    raise _arithmetic_error(node, _SELF_CROSSING)

            # after - before, which removes a name that occurs nowhere on its left
            case _Node("-", [terms, removed]):
                if "." not in terms.leaves and set(removed.leaves) - set(terms.leaves):
                    raise _arithmetic_error(node, "takes out a term that is not there")


def _check_left_side(left: _Node) -> None:
    """Allow only a list of targets, such as `time + event`, and not `y / n` or `y + 1`."""
    for node in left.walk():
        if node.is_leaf:
            continue
        joins_targets = node.symbol == "+" and all(operand.leaves for operand in node.operands)
        if not joins_targets:
            raise _arithmetic_error(node, "on the left names no target")


def check_ratios(text: str, is_category: Callable[[str], bool]) -> None:
    """Raise an error for `a / b` unless a is a category, in which b can be nested."""
    for node in _syntax_tree(text).walk():
        if node.symbol != "/" or node.is_leaf:
            continue
        outer_names = node.operands[0].leaves
        if not any(name.startswith("C(") or is_category(name) for name in outer_names):
            raise _arithmetic_error(node, "is the first term and its product with the second")


def _arithmetic_error(node: _Node, meaning: str) -> ValueError:
    """Return an error that says what an operator means, and spells out the cure if it is short."""
    operands = node.operands
    is_short = all(len(operand.leaves) == 1 for operand in operands) and operands[-1].is_leaf
    has_compound_base = node.symbol in ("**", "^") and not operands[0].is_leaf
    if not is_short or has_compound_base:
        return ValueError(f"In this formula, {node.symbol!r} {meaning}. Put arithmetic inside I().")

    shown = f" {node.symbol} ".join(operand.leaves[0] for operand in operands)
    cure = f"I({shown.replace(' : ', ' * ')})"
    return ValueError(f"In a formula, {shown!r} {meaning}. For arithmetic, write {cure}.")
