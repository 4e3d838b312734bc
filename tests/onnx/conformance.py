"""ONNX's node tests, the list of those that are refused, and the support table in the docs.

`python -m tests.onnx.conformance` writes the list and the table again.
"""

import functools
import re
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx

import graphdsl as dml
from graphdsl.ir.tensor import is_float, is_narrow_float
from graphdsl.onnx import backend
from graphdsl.onnx.importer.folding import NotKnownError
from graphdsl.onnx.importer.functions import is_function
from graphdsl.onnx.importer.refusals import RefusedModelError
from graphdsl.onnx.importer.registry import MICROSOFT, converters, declared_schema

LIST = Path(__file__).with_name("refused.txt")
PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
NEAR_MISS = "it runs, but misses the tolerance: values are up to two steps of their type off"
DRAWN = "it runs, but expects the numbers that NumPy's own generator drew"
ROUNDED = "it runs, but gives an exact 0 where the test expects NumPy's rounding error"
MARKER = "<!-- From here on the page is written by `python -m tests.onnx.conformance`. -->\n"


@functools.cache
def cases():
    """Every node test by name. ONNX computes them on the spot, which takes about ten seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return {case.name: case for case in sorted(collect_testcases(), key=lambda x: x.name)}


def refusal(case, device):
    """Why a test does not pass, or None if it does. A wrong answer is an `AssertionError`."""
    reason = None
    try:
        prepared = backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            results = prepared.run(list(map(_as_array, inputs)))
            for result, expected in zip(results, map(_as_array, outputs), strict=True):
                if _is_drawn(case):
                    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
                    reason = DRAWN
                elif _expects_rounding_error(result, expected, case):
                    reason = ROUNDED
                elif _is_near_miss(result, expected, case):
                    reason = NEAR_MISS
                elif is_float(result.dtype):
                    assert result.dtype == expected.dtype
                    wide = result.astype(np.float64), expected.astype(np.float64)
                    np.testing.assert_allclose(*wide, case.rtol, case.atol, strict=True)
                else:
                    np.testing.assert_array_equal(result, expected, strict=True)
    except RefusedModelError as error:
        causes = sorted((x.error for x in error.refusals), key=lambda x: type(x) is NotKnownError)
        return str(causes[0])
    return reason


def listed_refusals():
    """The reason for each test in the list."""
    sections = re.findall(r"^\[(.+)\]\n((?:test_.+\n)+)", LIST.read_text(), re.M)
    return {name: reason for reason, names in sections for name in names.split()}


def support_table():
    refused = listed_refusals()
    counts, reasons = defaultdict(Counter), defaultdict(set)
    for name, case in cases().items():
        if len(case.model.graph.node) == 1 and "_expanded" not in name:
            operator = case.model.graph.node[0].op_type
            counts[operator][name not in refused] += 1
            if name in refused:
                reasons[operator].add(re.sub(r"type \w+ is", "type is", refused[name]))
    schemas = {x.name: x for x in onnx.defs.get_all_schemas() if not x.domain}
    theirs = {name for name in converters() if declared_schema(name)}
    converted = converters().keys() - theirs
    expanded = {name for name, x in schemas.items() if is_function(x)} - converted
    groups = {
        "Converted": converted & schemas.keys(),
        "Expanded from ONNX's own definitions": expanded,
        "Retired from ONNX, and converted": converted - schemas.keys(),
        f"ONNX Runtime's, all but one of the domain `{MICROSOFT}`": {
            x.split(".")[-1] for x in theirs
        },
        "Not supported": schemas.keys() - converted - expanded,
    }
    passed = len(cases()) - len(refused)
    lines = [f"Of the {len(cases()):,} node tests of onnx {_version()}, {passed:,} pass.", ""]
    for title, names in groups.items():
        lines += [textwrap.fill(f"**{title}.** {', '.join(sorted(names))}.", 100), ""]
    lines += [
        "The operators in the first two groups pass all their tests, except for these.",
        "",
        "| Operator | Tests passed | Why not the others |",
        "| --- | --- | --- |",
    ]
    for name in sorted(reasons.keys() & (converted | expanded)):
        why = "; ".join(sorted(reasons[name]))
        lines.append(f"| {name} | {counts[name][True]} of {counts[name].total()} | {why} |")
    return "\n".join(lines) + "\n"


def _is_drawn(case):
    """Whether the expected values are random. ONNX leaves the generator to each engine."""
    return bool(re.match("test_(bernoulli|training_dropout(?!_zero_ratio))", case.name))


def _expects_rounding_error(result, expected, case):
    """The inverse DFT's expected values are NumPy's in float32, whose terms fail to cancel."""
    if not case.name.startswith("test_dft_inverse") or result.shape != expected.shape:
        return False
    missed = ~np.isclose(result, expected, case.rtol, case.atol)
    return missed.any() and not result[missed].any() and abs(expected[missed]).max() < 2e-7


def _is_near_miss(result, expected, case):
    """ONNX's tolerance is at most a step of a 16-bit float, and its answers round at each stage."""
    is_alike = (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if not is_alike or not is_narrow_float(result.dtype):
        return False
    found, wanted = result.astype(np.float64), expected.astype(np.float64)
    if np.allclose(found, wanted, case.rtol, case.atol, equal_nan=True):
        return False
    return np.all(abs(found - wanted) <= 2 * abs(np.spacing(expected)))


def _version():
    return ".".join(onnx.__version__.split(".")[:2])


def _as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _rewrite():
    device, by_reason = dml.Device("reference"), defaultdict(list)
    for name, case in cases().items():
        if reason := refusal(case, device):
            by_reason[reason].append(name)
    sections = ["\n".join([f"[{reason}]", *names]) for reason, names in sorted(by_reason.items())]
    heading = f"The node tests of onnx {_version()} that do not pass, by the first reason given."
    LIST.write_text("\n\n".join([heading, *sections]) + "\n")
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + support_table())


if __name__ == "__main__":
    _rewrite()
