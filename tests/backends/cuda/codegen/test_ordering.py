"""Sorts, selections, scans and scatters compile for real GPUs."""

import itertools
import re

import numpy as np
import pytest

import graphdsl as dml
from tests.backends.cuda.codegen.test_nvrtc import CARDS, compile_once, kernels_of
from tests.support import deferred

NETWORKS = {
    "sort": lambda x, _: dml.sort(x),
    "argsort": lambda x, _: dml.argsort(x.astype("float64")),
    "top_k": lambda x, _: dml.top_k(x, 1, 10).values,
    "scan": lambda x, _: np.cumsum(x, 1),
    "scatter": lambda x, i: dml.scatter_elements(x, i, x, 1, reduction="add"),
    "suppression": lambda x, _: dml.non_max_suppression(x.T[None], x[None], 100, 0.5, 0.1),
    "unique": lambda _, i: dml.unique(i.astype("int8"), 1, False).counts,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "length", "architecture"),
    deferred(
        pytest.mark.exhaustive,
        list(itertools.product(NETWORKS, [100_000, "N"], [75, 90, 120])),
        keep=[
            ("sort", "N", 90),
            ("top_k", 100_000, 75),
            ("scan", "N", 120),
            ("suppression", "N", 90),
        ],
    ),
)
def test_their_kernels_do_not_spill(name, length, architecture):
    builder = dml.GraphBuilder("reference")
    x, indices = builder.input("x", [4, length]), builder.input("i", [4, length], "int64")
    builder.output("y", NETWORKS[name](x, indices))
    for kernel, text in kernels_of(builder, "float32", CARDS[architecture]):
        _, log = compile_once(text.source, architecture)
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, f"{kernel.kind}: {log}"
