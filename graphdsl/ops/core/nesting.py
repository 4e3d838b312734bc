"""Flattens the nested tuples, lists and dicts that control flow passes to a user's functions."""

from collections.abc import Iterator, Sequence
from typing import Any


def leaves_of(nest: Any) -> list[Any]:
    """Return the values in a nest, in order. None holds no value."""
    if nest is None:
        return []
    if isinstance(nest, dict):
        return leaves_of([nest[key] for key in sorted(nest, key=repr)])
    if isinstance(nest, tuple | list):
        return [leaf for item in nest for leaf in leaves_of(item)]
    return [nest]


def with_leaves(nest: Any, leaves: Sequence[Any]) -> Any:
    """Return a nest of the same form, with these values in place of its own."""
    return _filled(nest, iter(leaves))


def form_of(nest: Any) -> str:
    """Return a nest's form as text, such as `(*, {'a': *})`. A list has that of a tuple."""
    if isinstance(nest, dict):
        return f"{{{', '.join(f'{x!r}: {form_of(nest[x])}' for x in sorted(nest, key=repr))}}}"
    if isinstance(nest, tuple | list):
        return f"({', '.join(map(form_of, nest))})"
    return "None" if nest is None else "*"


def _filled(nest: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(nest, dict):
        filled = {key: _filled(nest[key], leaves) for key in sorted(nest, key=repr)}
        return {key: filled[key] for key in nest}
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))([_filled(item, leaves) for item in nest])
    return None if nest is None else next(leaves)
