"""What a plan's kernels share."""

import graphdsl as dml


def test_equal_kernels_share_one_text():
    builder = dml.GraphBuilder("cpu")
    for name, step in [("a", dml.exp), ("b", dml.exp), ("c", dml.sin)]:
        builder.output(f"{name}_out", step(builder.input(name, [8])))
    first, second, third = (x.source for x in builder.build().kernels)
    assert first is second
    assert first != third
