"""The one error that lists everything in a model that could not be imported."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphdsl.errors import GraphDSLError, UnsupportedError

_REASONS, _SUBJECTS = 10, 3
"""How many reasons the message gives, and how many nodes for each."""


@dataclass(frozen=True)
class Refusal:
    subject: str
    """The node, input, output or initializer."""
    error: GraphDSLError


class BlockedError(Exception):
    """A node cannot be converted because of a refusal that has been recorded already."""


class RefusedModelError(UnsupportedError):
    """Some parts of a model cannot be imported. Those that share a reason share a line."""

    def __init__(self, refusals: Sequence[Refusal]) -> None:
        super().__init__(refusals)
        self.refusals = tuple(refusals)

    def __str__(self) -> str:
        subjects: dict[str, dict[str, None]] = {}
        for refusal in self.refusals:
            subjects.setdefault(str(refusal.error), {})[refusal.subject] = None
        lines = [f"  {reason} ({_a_few(list(names))})" for reason, names in subjects.items()]
        if len(lines) > _REASONS + 1:
            lines[_REASONS:] = [f"  and {len(lines) - _REASONS:,} more reasons, in .refusals"]
        return "\n".join(["the ONNX model cannot be imported:", *lines])


def _a_few(subjects: Sequence[str]) -> str:
    """Return the one subject, or else their number and the first few."""
    if len(subjects) == 1:
        return subjects[0]
    shown = [*subjects[:_SUBJECTS], *["..."] * (len(subjects) > _SUBJECTS)]
    return f"{len(subjects):,} times: {', '.join(shown)}"
