"""Tells kernels apart by what they compute, so that code for one need be written only once."""

import hashlib
from dataclasses import fields, is_dataclass
from typing import Any

from graphdsl.compiler.plan import Kernel
from graphdsl.ir.index import Symbol
from graphdsl.ir.interned import Interned
from graphdsl.ir.tensor import Tensor

_LABELS = ("operator", "operators", "anchor")
"""Fields that never reach a kernel's code."""


def fingerprint(kernel: Kernel) -> str:
    """A digest of every field, with buffers and symbols known by their places as arguments."""
    places = {argument: place for place, argument in enumerate(kernel.buffers + kernel.symbols)}
    lines: list[str] = []
    written: dict[Any, str] = {}

    def text(part: Any) -> str:
        if isinstance(part, tuple):
            return f"({','.join(map(text, part))})"
        if isinstance(part, Tensor) or isinstance(type(part), Interned):
            if part not in written:  # Shared parts are numbered, or a diamond would double.
                lines.append(f"{type(part).__name__}{text(contents(part))}")
                written[part] = f"#{len(lines)}"
            return written[part]
        if is_dataclass(part):
            values = (getattr(part, x.name) for x in fields(part) if x.name not in _LABELS)
            return f"{type(part).__name__}{text(tuple(values))}"
        return repr(part)

    def contents(part: Any) -> Any:
        if isinstance(part, Tensor):
            return places.get(part), part.shape, part.dtype
        if isinstance(part, Symbol):
            return places.get(part), part.low, part.likely, part.high
        return part.arguments

    lines.append(text(kernel))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
