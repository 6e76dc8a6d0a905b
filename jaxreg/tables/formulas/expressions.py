"""What the Python expression of a factor names: its columns and its functions.

A factor such as `log(income + 1)` is Python, except that a name in backticks is a column, as in
log(`net income`). Nothing here evaluates an expression. `safety.py` checks one and `rewriting.py`
prepares it to be run. Both start from `syntax_tree`, so that what is run is what was checked.

In code that is run, each column goes by an alias: an identifier that holds its name in hexadecimal.
So any name will do for a column, and one that is called `exp` or `C` hides no function. formulaic
has aliases too, but they may differ from one call to the next, and so cannot be saved.

In this package, an `expression` is as the user wrote it, and `code` has aliases for its columns.
"""

import ast
import re

from jaxreg.tables.formulas.transforms import CONTRASTS, FUNCTIONS, NUMERIC_FUNCTIONS

# Matches an alias, such as "_0x616765_" for the column "age", and captures the hexadecimal digits.
_ALIAS = r"_[01]x([0-9a-f]*)_"
# Matches "`net income`", and captures the name between the backticks.
_IN_BACKTICKS = r"`([^`]*)`"

ARITHMETIC_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
LOGICAL_OPERATORS = (ast.BitAnd, ast.BitOr)


def alias(name: str, coded: bool = False) -> str:
    """Return the identifier that stands for a column in code.

    A column of numbers has a second, `coded` alias inside C(), which takes the numbers for the
    codes of levels. Unseen codes are replaced there, while other terms must still see the true
    numbers.
    """
    return f"_{coded:d}x{name.encode().hex()}_"


def is_alias(identifier: str) -> bool:
    return re.fullmatch(_ALIAS, identifier) is not None


def aliases_in(code: str) -> list[str]:
    return [match[0] for match in re.finditer(_ALIAS, code)]


def as_written(code: str) -> str:
    """Return the code with each alias replaced by its column's name, in backticks if need be."""

    def written_name(match: re.Match[str]) -> str:
        name = bytes.fromhex(match[1]).decode()
        return name if name.isidentifier() else f"`{name}`"

    return re.sub(_ALIAS, written_name, code)


def syntax_tree(expression: str) -> ast.expr:
    """Parse an expression, after replacing each name in backticks by its alias."""
    python = re.sub(_IN_BACKTICKS, lambda match: alias(match[1]), expression)
    return ast.parse(python, mode="eval").body


def name_of(node: ast.Name) -> str:
    """Return the name that a node stands for, whether or not the node holds an alias."""
    return as_written(node.id).strip("`")


def function_of(call: ast.Call) -> str:
    """Return the name of the function that is called, such as "log" or "np.log"."""
    return ast.unparse(call.func)


def calls(expression: str) -> list[str]:
    """Return the names of the functions that the expression calls, from the outside in.

    The first entry is the call that makes up the whole expression, or "" if there is no such call.
    So `exp(log(x))` gives ["exp", "log"], and `1 + log(x)` gives ["", "log"].
    """
    tree = syntax_tree(expression)
    names = [function_of(node) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    if isinstance(tree, ast.Call):
        return names
    return ["", *names]


def has_contrasts(expression: str) -> bool:
    """Return whether it is a C() that says how to code its levels, as `C(g, contr.sum)` does."""
    match syntax_tree(expression):
        case ast.Call(func=ast.Name(id="C"), args=args, keywords=keywords):
            return len(args) > 1 or any(keyword.arg == "contrasts" for keyword in keywords)
    return False


def value_nodes(tree: ast.expr) -> list[ast.Name]:
    """Return the nodes of the names that are values: in `np.log(x) + f(y)`, those of x and y."""
    nodes = list(ast.walk(tree))
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    modules = [
        node.value
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node) in FUNCTIONS | CONTRASTS
    ]
    not_values = functions + modules
    return [node for node in nodes if isinstance(node, ast.Name) and node not in not_values]


def values_named(expression: str) -> list[str]:
    """Return the names that are not called: columns, and any variables of the user's."""
    return [name_of(node) for node in value_nodes(syntax_tree(expression))]


def all_named(expression: str) -> list[str]:
    """Return every name in the expression, whether of a value, a function or a module."""
    nodes = ast.walk(syntax_tree(expression))
    return [name_of(node) for node in nodes if isinstance(node, ast.Name)]


def coded_node(tree: ast.expr) -> ast.Name | None:
    """Return the column's node if the whole expression is like `C(column)`, and else None."""
    match tree:
        case ast.Call(func=ast.Name(id="C"), args=[ast.Name() as column, *_]):
            return column
    return None


def coded_columns(expression: str) -> list[str]:
    """Return ["zip"] for `C(zip)`, which takes its values for levels, and [] for other factors."""
    column = coded_node(syntax_tree(expression))
    return [] if column is None else [name_of(column)]


def transformed_columns(expression: str) -> dict[str, str]:
    """Return the columns that are passed directly to a function of numbers, as {"x": "log"}."""
    functions = {}
    for node in ast.walk(syntax_tree(expression)):
        if not isinstance(node, ast.Call) or function_of(node) not in NUMERIC_FUNCTIONS:
            continue
        for argument in node.args:
            if isinstance(argument, ast.Name):
                functions[name_of(argument)] = function_of(node)
    return functions
