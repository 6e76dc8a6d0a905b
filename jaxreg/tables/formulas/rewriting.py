"""Turn a factor's expression into the code that formulaic runs.

There are two steps. `as_code` replaces the columns by their aliases (see `expressions.py`).
`as_meant` then corrects the places where NumPy or formulaic would compute something other than the
formula appears to say. Model files key the state of their transforms by the resulting text, so the
same expression must always give the same code.
"""

import ast
from collections.abc import Collection

from jaxreg.tables.formulas.expressions import (
    ARITHMETIC_OPERATORS,
    LOGICAL_OPERATORS,
    alias,
    as_written,
    coded_node,
    function_of,
    is_alias,
    name_of,
    syntax_tree,
    value_nodes,
)
from jaxreg.tables.formulas.transforms import NUMERIC_FUNCTIONS, STATEFUL
from jaxreg.tables.labels import label_of


def as_code(expression: str, columns: Collection[str], labelled: Collection[str]) -> str:
    """Return the expression with an alias for each of the `columns`.

    `labelled` are the columns that hold categories. Their levels are text, so a number that stands
    for one is made text too: `grade == 2` becomes `grade == '2'`.
    """
    tree = syntax_tree(expression)
    for node in ast.walk(tree):
        _quote_levels(node, labelled)

    coded = coded_node(tree)
    for node in value_nodes(tree):
        name = name_of(node)
        if name in columns:
            node.id = alias(name, coded=node is coded and name not in labelled)
    return ast.unparse(tree)


def _quote_levels(node: ast.AST, labelled: Collection[str]) -> None:
    """Make text, in place, of any number that the node uses as a level of a labelled column."""
    match node:
        # grade == 2
        case ast.Compare(left=ast.Name() as column) if name_of(column) in labelled:
            node.comparators = [_as_label(other) for other in node.comparators]

        # 2 == grade
        case ast.Compare(comparators=[ast.Name() as column]) if name_of(column) in labelled:
            node.left = _as_label(node.left)

        # C(grade, contr.treatment(2))
        case ast.Call(args=[ast.Name() as column, ast.Call() as contrast]):
            if name_of(column) in labelled and function_of(contrast) == "contr.treatment":
                contrast.args = [_as_label(argument) for argument in contrast.args]
                for keyword in contrast.keywords:
                    keyword.value = _as_label(keyword.value)


def _as_label(node: ast.expr) -> ast.expr:
    """Return a literal number, such as 2 or -1.0, as its label. Other nodes are left alone."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return ast.Constant(label_of(number))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return ast.Constant(label_of(-number))
    return node


def as_meant(code: str) -> str:
    """Return the code with truth values and numbers converted wherever the other is needed.

    For example, `(a > 0) + (b > 0)` becomes `1.0 * (a > 0) + 1.0 * (b > 0)`, and `a & b` becomes
    `(a != 0) & (b != 0)`. The code `a > 0 & b > 0` is refused.
    """
    tree = syntax_tree(code)
    earlier_calls: set[str] = set()

    # ast.walk goes from the outside in, so its reverse rewrites each node after the node's parts.
    for node in reversed(list(ast.walk(tree))):
        match node:
            case ast.Compare() if any(map(_is_logical, [node.left, *node.comparators])):
                raise ValueError(
                    f"In {as_written(code)}, & or | is taken before the comparison. Put each "
                    "comparison in brackets, as in I((a > 0) & (b > 0))."
                )
            case ast.BinOp(op=operator) if isinstance(operator, ARITHMETIC_OPERATORS):
                node.left = _as_number(node.left)
                node.right = _as_number(node.right)
            case ast.BinOp(op=operator) if isinstance(operator, LOGICAL_OPERATORS):
                node.left = _as_truth_value(node.left)
                node.right = _as_truth_value(node.right)
            case ast.UnaryOp(op=ast.Invert()):
                node.operand = _as_truth_value(node.operand)
            case ast.UnaryOp(op=ast.USub()):
                node.operand = _as_number(node.operand)
            case ast.Call(args=[first, *_]) if function_of(node) in NUMERIC_FUNCTIONS:
                node.args[0] = _as_number(first)
                _make_distinct(node, earlier_calls)
    return ast.unparse(tree)


def _make_distinct(call: ast.Call, earlier_calls: set[str]) -> None:
    """Change the text of a repeated stateful call in place, so that `scale(x)` becomes `scale(+x)`.

    Of several calls with the same text, formulaic keeps the learned state of only one.
    """
    if function_of(call) in STATEFUL:
        while ast.unparse(call) in earlier_calls:
            call.args[0] = ast.UnaryOp(ast.UAdd(), call.args[0])
    earlier_calls.add(ast.unparse(call))


def _is_logical(node: ast.expr) -> bool:
    """Return whether the node's operator is &, | or ~."""
    return isinstance(getattr(node, "op", None), (*LOGICAL_OPERATORS, ast.Invert))


def _as_truth_value(node: ast.expr) -> ast.expr:
    """Return `column != 0` for a bare column, since truth values arrive as the floats 1 and 0."""
    if isinstance(node, ast.Name) and is_alias(node.id):
        return ast.Compare(node, [ast.NotEq()], [ast.Constant(0)])
    return node


def _as_number(node: ast.expr) -> ast.expr:
    """Return `1.0 * node` for a truth value, since NumPy takes True + True to be True."""
    if _is_logical(node) or isinstance(node, ast.Compare):
        return ast.BinOp(ast.Constant(1.0), ast.Mult(), node)

    # I() returns its argument unchanged, so that is what must be converted.
    if isinstance(node, ast.Call) and function_of(node) == "I":
        node.args = [_as_number(argument) for argument in node.args]
    return node
