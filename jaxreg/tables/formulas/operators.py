"""A formula's operators combine terms. Where one looks like arithmetic, it is refused."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from jaxreg.extras import require

_QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""
_DOTTED = r"(?<![\w.])[^\W\d]\w*(?:\.+\w+)+(?![\w.]|\s*\()"  # a name with dots that is not called


def as_in_python(text: str, columns: Collection[str] | None) -> str:
    """With R's power and R's names, such as ph.karno. `columns` is None if they are not known."""

    def spelled(found: re.Match[str]) -> str:
        word = found[0]
        if word == "^":
            return "**"
        if re.fullmatch(_QUOTED, word):
            return word
        is_column = not word.startswith(("np.", "contr.")) if columns is None else word in columns
        return f"`{word}`" if is_column else word

    return re.sub(rf"{_QUOTED}|\^|{_DOTTED}", spelled, text)


class _Node(NamedTuple):
    symbol: str  # an operator, or the text of a name, a call or a number
    parts: list["_Node"]

    @classmethod
    def of(cls, theirs: object) -> "_Node":
        if hasattr(theirs, "operator") and hasattr(theirs, "args"):
            return cls(theirs.operator.symbol, list(map(cls.of, theirs.args)))
        return cls(str(theirs), [])

    def walk(self) -> Iterator["_Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def leaves(self) -> list[str]:
        """Without the numbers that add or remove the intercept."""
        return [n.symbol for n in self.walk() if not n.parts and n.symbol not in ("0", "1")]

    @property
    def factors(self) -> set[str]:
        """Those of a plain product."""
        if self.symbol in ("*", ":"):
            return set().union(*(part.factors for part in self.parts))
        return set() if self.parts else {self.symbol}


def _tree(text: str) -> _Node:
    return _Node.of(require("formulaic.parser", "formulas").DefaultFormulaParser().get_ast(text))


def _not_arithmetic(node: _Node, meaning: str) -> ValueError:
    simple = all(len(part.leaves) == 1 for part in node.parts) and not node.parts[-1].parts
    shown = f" {node.symbol} ".join(part.leaves[0] for part in node.parts if simple)
    if not simple or (node.symbol in ("**", "^") and node.parts[0].parts):
        return ValueError(f"In this formula, {node.symbol!r} {meaning}. Put arithmetic inside I().")
    cure = f"I({shown.replace(' : ', ' * ')})"
    return ValueError(f"In a formula, {shown!r} {meaning}. For arithmetic, write {cure}.")


def check(text: str) -> None:
    tree = _tree(text)
    if tree.symbol == "~" and len(tree.parts) == 2:
        for node in tree.parts[0].walk():
            if node.parts and (node.symbol != "+" or not all(p.leaves for p in node.parts)):
                raise _not_arithmetic(node, "on the left names no target")
    for node in tree.walk():
        match node:
            case _Node("**" | "^", [base, _]) if len(base.leaves) == 1 and base.leaves != ["."]:
                raise _not_arithmetic(node, "crosses a term with itself, which adds nothing")
            case _Node("*" | ":", [a, b]) if (a.factors & b.factors) - {"."}:
                raise _not_arithmetic(node, "crosses a term with itself, which adds nothing")
            case _Node("-", [terms, removed]) if "." not in terms.leaves:
                if set(removed.leaves) - set(terms.leaves):
                    raise _not_arithmetic(node, "takes out a term that is not there")


def check_ratios(text: str, is_category: Callable[[str], bool]) -> None:
    """a / b nests b in a, which only a category can hold."""
    for node in _tree(text).walk():
        if node.symbol == "/" and node.parts:
            outer = node.parts[0].leaves
            if not any(name.startswith("C(") or is_category(name) for name in outer):
                raise _not_arithmetic(node, "is the first term and its product with the second")
