"""Write docs/operators.md from the operators' signatures and docstrings.

Run it from the checkout's root: `python -m docs.generate_operators`.
"""

import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any

import graphdsl as dml

PAGE = Path(__file__).with_name("operators.md")
WIDTH = 100

INTRODUCTION = """\
# Operators

<!-- Generated from the docstrings by `python -m docs.generate_operators`. -->

Each is a function of `graphdsl`, and takes a keyword `name=` that is not shown here. Wherever an
`Expression` is taken, a number or an array will do, as long as one operand is an expression.
Wherever a size is taken, it may be symbolic unless its type is `int`."""


def operators_by_module() -> dict[str, list[Callable[..., Any]]]:
    """The public functions of `graphdsl.ops`, in alphabetical order."""
    modules: dict[str, list[Callable[..., Any]]] = {}
    for name in sorted(dml.__all__):
        function = getattr(dml, name)
        is_alias = getattr(function, "__name__", name) != name
        if (
            not is_alias
            and inspect.isfunction(function)
            and function.__module__.startswith("graphdsl.ops.")
        ):
            modules.setdefault(function.__module__, []).append(function)
    return dict(sorted(modules.items()))


def type_name(annotation: Any) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"(\w+\.)+", "", text).replace("Tensor]", "Expression]")


def parameter_text(parameter: inspect.Parameter) -> str:
    star = "*" if parameter.kind is parameter.VAR_POSITIONAL else ""
    text = f"{star}{parameter.name}: {type_name(parameter.annotation)}"
    if (default := parameter.default) is parameter.empty:
        return text
    return f"{text} = {default.name if isinstance(default, Enum) else repr(default)}"


def signature_text(function: Callable[..., Any]) -> str:
    signature = inspect.signature(function)
    parameters = [parameter_text(x) for x in signature.parameters.values() if x.name != "name"]
    # Lines may break between parameters, but not inside one.
    joined = ", ".join(text.replace(" ", "\0") for text in parameters)
    text = f"{function.__name__}({joined})\0->\0{type_name(signature.return_annotation)}"
    lines = textwrap.fill(
        text, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return lines.replace("\0", " ")


def title(module: str) -> str:
    return module.rpartition(".")[2].replace("_", " ").capitalize()


def results_text(function: Callable[..., Any]) -> list[str]:
    """The fields of a result that has several."""
    name = type_name(inspect.signature(function).return_annotation).partition("[")[0]
    fields = getattr(getattr(dml, name, None), "_fields", ())
    return [f"`{name}` has {', '.join(f'`.{field}`' for field in fields)}."] if fields else []


def render() -> str:
    modules = operators_by_module()
    rows = ["| Family | Operators |", "| --- | --- |"]
    for module, functions in modules.items():
        links = ", ".join(f"[`{x.__name__}`](#{x.__name__})" for x in functions)
        rows.append(f"| {title(module)} | {links} |")
    blocks = [INTRODUCTION, "\n".join(rows)]
    for module, functions in modules.items():
        blocks += [f"## {title(module)}", inspect.getdoc(sys.modules[module]) or ""]
        for function in functions:
            blocks += [f"### {function.__name__}", f"```text\n{signature_text(function)}\n```"]
            blocks += [inspect.getdoc(function) or "", *results_text(function)]
    kinds = [x for name in dml.__all__ if inspect.isclass(x := getattr(dml, name))]
    rows = ["| Enumeration | Members |", "| --- | --- |"]
    for kind in (x for x in kinds if issubclass(x, Enum)):
        rows.append(f"| `{kind.__name__}` | {', '.join(f'`{x}`' for x in kind.__members__)} |")
    return "\n\n".join([*blocks, "## Enumerations", "\n".join(rows)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
