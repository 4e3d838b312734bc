"""Turns a graph's names, which may be any text, into variables and into keys of an archive."""

import builtins
import keyword
import re
from collections.abc import Iterable

from graphdsl.ops.library import OPERATORS

_LONGEST = 24
_OF_THE_SCRIPT = ["np", "dml", "builder", "device", "arrays", "weight", "size", "declare", "build"]
_OF_THE_SCRIPT += ["file", "bfloat16", "extreme"]
_RESERVED = {*keyword.kwlist, *keyword.softkwlist, *dir(builtins), *_OF_THE_SCRIPT, "l"}
_KINDS = "|".join([*OPERATORS, "constant"])
_AUTOMATIC = re.compile(rf"(?P<stem>.*)/(?:{_KINDS})(?:_\d+)?|(?:.*\.)?(?:{_KINDS})_\d+", re.DOTALL)


class Names:
    """Gives out identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*_RESERVED, *taken}
        self._counts: dict[str, int] = {}

    def like(self, name: str) -> str:
        """Return an unused identifier based on `name`: "/fc/Gemm_output_0" gives `fc_gemm`."""
        base = chosen = _identifier(name)
        if base in _RESERVED:
            chosen += "_"
        while chosen in self._taken:
            self._counts[base] = self._counts.get(base, 1) + 1
            chosen = f"{base}_{self._counts[base]}"
        self._taken.add(chosen)
        return chosen


def is_automatic(name: str) -> bool:
    """Return whether a builder or the ONNX importer might generate this name, such as `add_0`."""
    return bool(_AUTOMATIC.fullmatch(name))


def is_key(name: str) -> bool:
    """Return whether an .npz file can hold an array under this name, on every system."""
    is_plain = re.fullmatch(r"[\w./:-]{1,200}", name, re.ASCII)
    return bool(is_plain) and not name.endswith(".npy") and ".." not in name


def _identifier(name: str) -> str:
    """Return a name's last words in snake case. In a path of modules, they say the most."""
    if (found := _AUTOMATIC.fullmatch(name)) and found["stem"]:
        name = found["stem"]
    name = re.sub(r"(?i)_output_0(?=_|$)|^activation_", "", name)
    name = re.sub(r"(?<=[a-z]{3})(?=[A-Z][a-z])", "_", name)
    words = re.findall(r"[a-z0-9]+", re.sub(r"[^\x00-\x7f]", " ", name).lower())
    while len(words) > 1 and len("_".join(words)) > _LONGEST:
        del words[0]
    text = "_".join(words)[:_LONGEST] or "x"
    return f"x{text}" if text[0].isdigit() else text
