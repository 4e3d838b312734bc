"""Rewrites the manifest of an older saved model so that today's operators give its old results.

`_RULES` has an entry for each old version of the format, with a rule for each operator whose
meaning changed in the next. A rule is given the old record, and declares records of that meaning.
"""

import math
from collections.abc import Callable
from typing import Any

from graphdsl.graph.arguments import as_integer
from graphdsl.graph.attributes import from_json, to_json
from graphdsl.graph.enums import ReduceFunction
from graphdsl.ir.index import Index
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import BOOL
from graphdsl.ops.core.promotion import number_type
from graphdsl.ops.core.recording import each_operand
from graphdsl.ops.core.subscripts import as_step, expand_ellipsis, from_start
from graphdsl.runtime.manifest import Json, Replay


def upgrade(manifest: Json) -> Json:
    """Return a manifest of the current `VERSION` that computes what this one did."""
    while manifest["version"] < VERSION:
        manifest = _upgrade_once(manifest)
    return manifest


def _upgrade_once(manifest: Json) -> Json:
    rewriter = _Rewriter(manifest)
    numbers = list(range(len(rewriter.values)))  # The new number of each old value.

    def renumbered(reference: Any) -> Any:
        match reference:
            case {"size": _}:
                return reference
            case {"value": number}:
                return reference | {"value": renumbered(number)}
        return numbers[as_integer(reference, "a value's number", 0)]

    for entry in manifest["operators"]:
        rule = _RULES[manifest["version"]].get(entry["kind"], _Rewriter.declare)
        numbers += rule(rewriter, entry | {"inputs": each_operand(entry["inputs"], renumbered)})
    return manifest | {
        "version": manifest["version"] + 1,
        "operators": rewriter.operators,
        "checks": [renumbered(check) for check in manifest["checks"]],
        "outputs": {name: renumbered(number) for name, number in manifest["outputs"].items()},
    }


class _Rewriter(Replay):
    """The new records so far. A manifest holds no types or shapes, so they are replayed."""

    def __init__(self, manifest: Json) -> None:
        super().__init__(manifest, read_array=None)
        self.operators: list[Json] = []
        self._names = {entry["name"] for entry in manifest["operators"]}

    def declare(self, entry: Json) -> list[int]:
        self.operators.append(entry)
        return super().declare(entry)

    def insert(self, beside: Json, kind: str, inputs: Json, **attributes: Any) -> int:
        """Declare a further operator, named after the record `beside`, and return its value."""
        with self.graph.naming(beside["name"], self._names):
            name = self.graph.fresh_name(kind)
        recorded = {key: to_json(value) for key, value in attributes.items()}
        entry = {"name": name, "kind": kind, "inputs": inputs, "attributes": recorded}
        return self.declare(beside | entry)[0]


def _narrow_total(rewriter: _Rewriter, entry: Json) -> list[int]:
    """A total had its input's type, or int32 for bools. Wrapping once at the end gives the same."""
    (total,) = rewriter.declare(entry)
    dtype = number_type(rewriter.operand(entry["inputs"]["input"]).dtype)
    if rewriter.values[total].dtype == dtype:
        return [total]
    return [rewriter.insert(entry, "cast", {"input": total}, dtype=dtype)]


def _narrow_reduce(rewriter: _Rewriter, entry: Json) -> list[int]:
    is_total = from_json(entry["attributes"]["function"]) in _TOTALS
    return _narrow_total(rewriter, entry) if is_total else rewriter.declare(entry)


def _mask_later_keys(rewriter: _Rewriter, entry: Json) -> list[int]:
    """`causal` lined the first query up with the first key, which a triangular mask does too."""
    inputs, attributes = entry["inputs"], entry["attributes"]
    if not attributes.get("causal"):
        return rewriter.declare(entry)
    lengths = [rewriter.shape(inputs[parameter])[-2] for parameter in ("query", "key")]
    if lengths[0] == lengths[1]:
        return rewriter.declare(entry)

    def fill(sizes: Any, dtype: Any, value: float) -> int:
        arguments = {"output_sizes": sizes, "value_data_type": dtype, "value": value}
        return rewriter.insert(entry, "fill_value_constant", {}, **arguments)

    mask = rewriter.insert(entry, "lower_triangle", {"input": fill(lengths, BOOL, True)})
    if "mask" in inputs:
        dtype = rewriter.operand(inputs["mask"]).dtype
        hidden = fill([], dtype, False if dtype == BOOL else -math.inf)
        mask = rewriter.insert(
            entry, "where", {"condition": mask, "a": inputs["mask"], "b": hidden}
        )
    attributes = {key: x for key, x in attributes.items() if key not in ("causal", "mask")}
    return rewriter.declare(entry | {"inputs": inputs | {"mask": mask}, "attributes": attributes})


def _permit_any_index(how: str) -> Callable[[_Rewriter, Json], list[int]]:
    """An index outside its tensor was no error: a gather clamped it, and a scatter ignored it."""
    return lambda rewriter, entry: rewriter.declare(
        entry | {"attributes": entry["attributes"] | {"out_of_range": how}}
    )


def _unclipped_subscript(rewriter: _Rewriter, entry: Json) -> list[int]:
    """A slice with a symbolic bound or axis had to lie inside that axis, as a window must.

    So `x[:3]` had the known size 3, on which later operators may depend.
    """
    shape = rewriter.shape(entry["inputs"]["input"])
    key = expand_ellipsis(from_json(entry["attributes"]["key"]), shape)
    offsets: list[Index] = [0] * len(shape)
    sizes = list(shape)
    for axis, place in enumerate(place for place, item in enumerate(key) if item is not None):
        item, size = key[place], shape[axis]
        if isinstance(item, slice) and (item.start, item.stop) != (None, None):
            shift = int(as_step(item.step or 1) < 0)
            lower, upper = (item.stop, item.start) if shift else (item.start, item.stop)
            begin = 0 if lower is None else from_start(lower, size) + shift
            end = size if upper is None else from_start(upper, size) + shift
            if symbols_in([size, begin, end]):
                offsets[axis], sizes[axis] = begin, end - begin
                key[place] = slice(None, None, item.step)
    if tuple(sizes) == shape:
        return rewriter.declare(entry)
    window = rewriter.insert(
        entry,
        "slice",
        entry["inputs"],
        input_window_offsets=offsets,
        input_window_sizes=sizes,
        input_window_strides=[1] * len(shape),
    )
    return rewriter.declare(
        entry | {"inputs": {"input": window}, "attributes": {"key": to_json(key)}}
    )


_TOTALS = (
    ReduceFunction.L1,
    ReduceFunction.MULTIPLY,
    ReduceFunction.SUM,
    ReduceFunction.SUM_SQUARE,
)
_RULES: dict[int, dict[str, Callable[[_Rewriter, Json], list[int]]]] = {
    1: {
        "attention": _mask_later_keys,
        "cumulative_product": _narrow_total,
        "cumulative_summation": _narrow_total,
        "reduce": _narrow_reduce,
        "reduce_l1": _narrow_total,
        "reduce_product": _narrow_total,
        "reduce_sum": _narrow_total,
        "reduce_sum_square": _narrow_total,
        "subscript": _unclipped_subscript,
        **dict.fromkeys(
            ["take", "gather", "gather_elements", "gather_nd", "roi_align"],
            _permit_any_index("clamp"),
        ),
        **dict.fromkeys(["scatter_elements", "scatter_nd"], _permit_any_index("ignore")),
    },
}
"""A rule returns the numbers of the values that stand for the old results."""
VERSION = max(_RULES) + 1
