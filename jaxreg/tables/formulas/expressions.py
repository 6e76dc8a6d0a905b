"""The Python expressions in a formula: what they name, and whether they are safe to evaluate.

Nothing here evaluates one. What is checked and what is later run come from the same `_tree`.
"""

import ast
import math
import re
from collections.abc import Collection

from jaxreg.tables.formulas.transforms import CONTRASTS, FUNCTIONS, SIZED, STATEFUL
from jaxreg.tables.labels import label_of

_ALIAS = r"_[01]x([0-9a-f]*)_"
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_LOGIC = (ast.BitAnd, ast.BitOr)
_COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_MOST_DEGREES = 1000  # of a spline or a polynomial
_PLAIN_TEXT = r"[^\"'`\\]*"  # formulaic pastes a call's text into code, inside quotes


def alias(name: str, coded: bool = False) -> str:
    """An identifier for any column. formulaic's own may differ from one call to the next.

    A column has a second one for its values as the codes of C(), which other terms must not see.
    """
    return f"_{coded:d}x{name.encode().hex()}_"


def _tree(expression: str) -> ast.expr:
    unquoted = re.sub(r"`([^`]*)`", lambda found: alias(found[1]), expression)
    return ast.parse(unquoted, mode="eval").body


def as_code(expression: str, columns: Collection[str], labelled: Collection[str]) -> str:
    """With an alias for each column, so that one named `exp` or `C` hides no function.

    The levels of the `labelled` columns are text, so a number that stands for one is made so too.
    """
    tree = _tree(expression)
    for node in ast.walk(tree):
        _quote_levels(node, labelled)
    coded = _coded(tree)
    for node in _values(tree):
        name = _name(node)
        node.id = (
            alias(name, node in coded and name not in labelled) if name in columns else node.id
        )
    return ast.unparse(tree)


def as_meant(code: str) -> str:
    """Mended where Python or formulaic would compute something other than it appears to say."""
    tree, seen = _tree(code), set()
    for node in reversed(list(ast.walk(tree))):  # inner ones first
        match node:
            case ast.Compare() if any(map(_is_logic, [node.left, *node.comparators])):
                raise ValueError(
                    f"In {as_written(code)}, & or | is taken before the comparison. Put each "
                    "comparison in brackets, as in I((a > 0) & (b > 0))."
                )
            case ast.BinOp(op=op) if isinstance(op, _ARITHMETIC):
                node.left, node.right = _as_number(node.left), _as_number(node.right)
            case ast.BinOp(op=op) if isinstance(op, _LOGIC):
                node.left, node.right = _as_truth(node.left), _as_truth(node.right)
            case ast.UnaryOp(op=ast.Invert()):
                node.operand = _as_truth(node.operand)
            case ast.UnaryOp(op=ast.USub()):
                node.operand = _as_number(node.operand)
            case ast.Call(args=[first, *_]) if ast.unparse(node.func) in FUNCTIONS - {"C", "I"}:
                node.args[0] = _as_number(first)
                # formulaic keeps what a call has learned for only one of those with the same text.
                while ast.unparse(node.func) in STATEFUL and ast.unparse(node) in seen:
                    node.args[0] = ast.UnaryOp(ast.UAdd(), node.args[0])
                seen.add(ast.unparse(node))
    return ast.unparse(tree)


def _is_logic(node: ast.expr) -> bool:
    return isinstance(getattr(node, "op", None), (*_LOGIC, ast.Invert))


def _as_truth(node: ast.expr) -> ast.expr:
    """A true-or-false column arrives as ones and zeros."""
    is_column = isinstance(node, ast.Name) and re.fullmatch(_ALIAS, node.id)
    return ast.Compare(node, [ast.NotEq()], [ast.Constant(0)]) if is_column else node


def _as_number(node: ast.expr) -> ast.expr:
    """To NumPy, True + True is True."""
    is_truth = _is_logic(node) or isinstance(node, ast.Compare)
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "I":
        node.args = list(map(_as_number, node.args))
    return ast.BinOp(ast.Constant(1.0), ast.Mult(), node) if is_truth else node


def aliases_in(code: str) -> list[str]:
    return [found[0] for found in re.finditer(_ALIAS, code)]


def calls(expression: str) -> list[str]:
    """The functions that it calls, with "" first unless the whole of it is one call."""
    tree = _tree(expression)
    found = [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [""] * (not isinstance(tree, ast.Call)) + found


def has_contrasts(expression: str) -> bool:
    """Whether it is a C() that says how its levels are to be coded."""
    match _tree(expression):
        case ast.Call(func=ast.Name(id="C"), args=args, keywords=keywords):
            return len(args) > 1 or any(each.arg == "contrasts" for each in keywords)
    return False


def _quote_levels(node: ast.AST, labelled: Collection[str]) -> None:
    match node:
        case ast.Compare(left=ast.Name() as column) if _name(column) in labelled:
            node.comparators = list(map(_as_label, node.comparators))
        case ast.Compare(comparators=[ast.Name() as column]) if _name(column) in labelled:
            node.left = _as_label(node.left)
        case ast.Call(args=[ast.Name() as column, ast.Call() as contrast]) if (
            _name(column) in labelled and ast.unparse(contrast.func) == "contr.treatment"
        ):
            contrast.args = list(map(_as_label, contrast.args))
            for keyword in contrast.keywords:
                keyword.value = _as_label(keyword.value)


def _as_label(node: ast.expr) -> ast.expr:
    match node:
        case ast.Constant(value=int() | float() as number):
            return ast.Constant(label_of(number))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return ast.Constant(label_of(-number))
    return node


def as_written(code: str) -> str:
    def name(found: re.Match[str]) -> str:
        text = bytes.fromhex(found[1]).decode()
        return text if text.isidentifier() else f"`{text}`"

    return re.sub(_ALIAS, name, code)


def _name(node: ast.Name) -> str:
    return as_written(node.id).strip("`")


def _values(tree: ast.expr) -> list[ast.Name]:
    nodes = list(ast.walk(tree))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    modules = [
        node.value
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node) in FUNCTIONS | CONTRASTS
    ]
    return [node for node in nodes if isinstance(node, ast.Name) and node not in called + modules]


def values_named(expression: str) -> list[str]:
    """The names in it that are not called: columns, and the user's own values."""
    return list(map(_name, _values(_tree(expression))))


def all_named(expression: str) -> list[str]:
    return [_name(node) for node in ast.walk(_tree(expression)) if isinstance(node, ast.Name)]


def _coded(tree: ast.expr) -> list[ast.Name]:
    match tree:
        case ast.Call(func=ast.Name(id="C"), args=[ast.Name() as column, *_]):
            return [column]
    return []


def coded_columns(expression: str) -> list[str]:
    """The column whose values are taken for levels, as in C(code)."""
    return list(map(_name, _coded(_tree(expression))))


def transformed_columns(expression: str) -> dict[str, str]:
    """The columns that are given straight to a transform of numbers, each with its name."""
    found: dict[str, str] = {}
    for node in ast.walk(_tree(expression)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in FUNCTIONS - {"C", "I"}:
            columns = (each for each in node.args if isinstance(each, ast.Name))
            found |= dict.fromkeys(map(_name, columns), ast.unparse(node.func))
    return found


def is_listed(expression: str, columns: Collection[str]) -> bool:
    """Whether it is made of columns, numbers, operators and the listed transforms alone."""
    try:
        return _is_value(_tree(expression), columns)
    except (SyntaxError, ValueError, RecursionError):
        return False


def _is_value(node: ast.expr, columns: Collection[str]) -> bool:
    match node:
        case ast.Name():
            return _name(node) in columns
        case ast.Constant(value=int() | float()):
            return True
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Invert(), operand=operand):
            return _is_value(operand, columns)
        case ast.BinOp(op=ast.Pow()) if not _has_column(node, columns):
            return False  # a power of whole numbers can take for ever
        case ast.BinOp(left=left, op=op, right=right) if isinstance(op, _ARITHMETIC + _LOGIC):
            return _is_value(left, columns) and _is_value(right, columns)
        case ast.Compare(left=left, ops=[op], comparators=[right]) if isinstance(op, _COMPARISONS):
            return _is_argument(left, columns) and _is_argument(right, columns)
        case ast.Call():
            return _is_call(node, FUNCTIONS, columns)
    return False


def _data_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args[:1], *(each.value for each in call.keywords if each.arg in ("data", "x"))]


def _has_column(node: ast.AST, columns: Collection[str]) -> bool:
    """Whether it has a value for each row."""
    match node:
        case ast.Name():
            return _name(node) in columns
        case ast.Call():
            return any(_has_column(each, columns) for each in _data_of(node))
        case ast.BinOp() | ast.UnaryOp():
            return any(_has_column(part, columns) for part in ast.iter_child_nodes(node))
        case ast.Compare(left=left, comparators=[right]):
            return _has_column(left, columns) or _has_column(right, columns)
    return False


def _is_modest(call: ast.Call, columns: Collection[str]) -> bool:
    """Whether its df or degree, however that is worked out, leaves it quick to evaluate."""
    named = [each.value for each in call.keywords if each.arg in ("df", "degree")]
    sizes = [
        *named,
        *(each for each in call.args[1:] if not isinstance(each, ast.List | ast.Tuple)),
    ]
    for size in (each for each in sizes if not _has_column(each, columns)):
        numbers = [getattr(part, "value", None) for part in ast.walk(size)]
        if math.prod(abs(n) + 1 for n in numbers if isinstance(n, int)) > _MOST_DEGREES + 1:
            return False
    return True


def _is_call(call: ast.Call, functions: Collection[str], columns: Collection[str]) -> bool:
    keywords = all(each.arg and not each.arg.startswith("_") for each in call.keywords)
    arguments = [*call.args, *(each.value for each in call.keywords)]
    name = ast.unparse(call.func)
    # Text or a list that I() or C() handed on could be repeated without end.
    if name in FUNCTIONS and not all(_is_value(each, columns) for each in _data_of(call)):
        return False
    known = name in functions and (name not in SIZED or _is_modest(call, columns))
    return known and keywords and all(_is_argument(each, columns) for each in arguments)


def _is_argument(node: ast.expr, columns: Collection[str]) -> bool:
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
