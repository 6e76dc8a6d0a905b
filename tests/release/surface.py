"""The public calls and commands of the installed jaxreg, as plain data."""

import inspect
import json
import pathlib

import typer

RECORD = pathlib.Path(__file__).parents[1] / "data" / "release-0.1.0"


def recorded(name):
    return json.loads((RECORD / f"{name}.json").read_text())


def parameters(call):
    """Names, kinds and defaults, in order. A required parameter has no default."""
    return [
        {"name": p.name, "kind": p.kind.name}
        | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(call).parameters.values()
    ]


def _option(param):
    flagged = param.param_type_name == "option"
    return {
        "flags": [*param.opts, *param.secondary_opts] if flagged else [],
        "required": param.required,
        "default": repr(param.default),
        "switch": getattr(param, "is_flag", False),
        "repeats": param.multiple,
    }


def commands():
    """Each command's arguments, in order, and its options. The bare `jaxreg` is the command ''."""
    from jaxreg.cli.app import app

    root, found = typer.main.get_command(app), {}
    for name, command in {"": root, **root.commands}.items():
        params = [_option(param) for param in command.params]
        found[name] = {
            "arguments": [param for param in params if not param["flags"]],
            "options": [param for param in params if param["flags"]],
        }
    return found
