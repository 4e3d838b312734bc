"""Lays out Python as `ruff format` and Black leave it, at any line length from 88 up.

Brackets are on one line, or have one item a line and a trailing comma, which formatters respect.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

WIDTH = 88
INDENT = "    "


@dataclass(frozen=True)
class Brackets:
    """Code that can be broken over lines between its items, such as a call or a list."""

    opening: str
    items: Sequence[Code]
    closing: str

    def __str__(self) -> str:
        return f"{self.opening}{', '.join(map(str, self.items))}{self.closing}"


Code: TypeAlias = str | Brackets


def call(function: str, *arguments: Code) -> Brackets:
    return Brackets(f"{function}(", arguments, ")")


def prefixed(prefix: str, code: Code) -> Code:
    return prefix + code if isinstance(code, str) else replace(code, opening=prefix + code.opening)


def unprefixed(prefix: str, code: Code) -> Code:
    if isinstance(code, str):
        return code.removeprefix(prefix)
    return replace(code, opening=code.opening.removeprefix(prefix))


def fits(code: Code, indent: str) -> bool:
    """Return whether a statement fits on one line."""
    return len(f"{indent}{code}") <= WIDTH


def statement(code: Code, comment: str = "", indent: str = INDENT) -> list[str]:
    """Return the lines of a statement in a function's body, with the comment if it fits."""
    ending = f"  # {comment}" if comment else ""
    if not fits(f"{code.closing if isinstance(code, Brackets) else code}{ending}", indent):
        ending = ""
    return _lines(code, indent, ending)


def _lines(code: Code, indent: str, ending: str) -> list[str]:
    one_line = f"{indent}{code}{ending}"
    if isinstance(code, str) or len(one_line) <= WIDTH or not code.items:
        return [one_line]
    items = [line for item in code.items for line in _lines(item, indent + INDENT, ",")]
    return [indent + code.opening, *items, indent + code.closing + ending]
