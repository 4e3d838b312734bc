"""Small files that ask for too much. `python -m tests.onnx.importer.oversized` tries each under a
cap on memory and processor time, and prints what became of it."""

import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import graphdsl as dml
from tests.onnx.support import parse
from tests.runtime.test_archive import rewrite

MEMORY = 1 << 30
SECONDS = 60
X = np.ones(1, np.float32)


def model(body, inputs="float[1] x", functions="", **initializers):
    text = f"g ({inputs}) => (float[1] y) {{ {body} }} {functions}"
    return parse(text, domains=', "local": 1', **initializers)


def calls(depth, body):
    """Functions of which each calls the next, as `body` says."""
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    bodies = [body.replace("next", f"local.f{n + 1}") for n in range(depth)] + ["b = Neg(a)"]
    functions = " ".join(f"{header} f{n} (a) => (b) {{ {x} }}" for n, x in enumerate(bodies))
    return model("y = local.f0(x)", functions=functions)


def loops(depth, rounds):
    body = "y = Neg(x)"
    for _ in range(depth):
        body = f"y = Loop(n, , x) <body = g (int64 i, bool go, float[1] x) => (go, y) {{{body}}}>"
    return model(body, n=rounds)


def branches(depth):
    """Built in place, since protobuf parses nothing so deep."""
    result = model("y = Neg(x)", yes=True)
    node = result.graph.node[0]
    for _ in range(depth):
        node.op_type, node.input[0] = "If", "yes"
        node.attribute.add(name="else_branch", type=onnx.AttributeProto.GRAPH)
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name="y")
        node = graph.node.add(op_type="Neg", input=["x"], output=["y"])
    return result


def chain(length):
    result = model("y = Neg(x)")
    result.graph.node.extend([result.graph.node[0]] * length)
    return result


def sparse(size):
    result = model("y = Add(x, s)")
    parts = onnx.numpy_helper.from_array(X, "s"), onnx.numpy_helper.from_array(np.array([0]))
    result.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [size]))
    return result


def squarings(times):
    return model(f"s = Shape(x) {'s = Mul(s, s) ' * times} y = Expand(x, s)", "float[N] x")


def repeated(step, end):
    """Each step builds on the last one's symbolic size."""
    return model(f"s = Shape(x) {step * 60} {end}", "float[N] x", two=[2], three=[3], last=[-1])


def shaped_by(body, **initializers):
    """The sum of `t` decides a shape, so the importer must work it out."""
    return model(f"{body} s = ReduceSum(t) y = Expand(x, s)", **initializers)


def summed(body, **initializers):
    return model(f"{body} s = ReduceSum(t) y = Add(x, s)", **initializers)


def load(change):
    builder = dml.from_onnx(model("y = Neg(x)", "float[N, N] x"), "reference")
    with tempfile.TemporaryDirectory() as folder:
        builder.build().save(path := Path(folder, "model.gdsl"))
        rewrite(path, change)
        return dml.load(path, "cpu")


def run(source, device="reference"):
    built = dml.from_onnx(source, device).build()
    return built(*(np.ones(desc.sizes, np.float32) for desc in built.inputs.values()))


def window(operator, **attributes):
    written = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    operands = "x, x" if operator.startswith("Conv") else "x"
    return model(f"y = {operator}<{written}>({operands})", "float[1, 1, 1, 1] x")


_THIRDS = "a = Div(s, two) b = Div(s, three) s = Add(a, b) "
_HALVES = "a = Div(s, two) s = Mul(a, three) "
_CUT = "part = Slice(x, two, last) x = Concat<axis = 0>(x, part) "
HUGE = [2**38]
CASES = {
    "nodes": (lambda: run(chain(200_000)), "limit of 200,000 nodes"),
    "functions that double": (lambda: run(calls(40, "t = next(a) b = next(t)")), "200,000 nodes"),
    "nested functions": (lambda: run(calls(2000, "b = next(a)")), "more than 48 deep"),
    "nested graphs": (lambda: run(branches(2000)), "more than 48 deep"),
    "nested loops": (lambda: run(loops(4, 256)), "200,000 nodes"),
    "rank": (lambda: run(model("y = Reshape(x, s)", s=[1] * 5000)), "5,000 axes"),
    "an input's rank": (lambda: run(model("y = Neg(x)", f"float{[1] * 33} x")), "33 axes"),
    "an input's size": (lambda: run(model("y = Neg(x)", f"float[{2**62}] x")), "elements"),
    "an empty tensor": (lambda: run(model("y = Expand(x, s)", s=[2**62, 0, 2**62])), "elements"),
    "Expand": (lambda: run(model("y = Expand(x, s)", s=[2**31] * 2)), "elements"),
    "Tile": (lambda: run(model("y = Tile(x, s)", s=[2**41])), "elements"),
    "a sparse tensor": (lambda: run(sparse(2**36)), "tensors pass the limit"),
    "a sparse tensor in the limit": (lambda: run(sparse(2**29)), "no room to import.*2.00 GiB"),
    "a folded ConstantOfShape": (
        lambda: run(shaped_by("t = ConstantOfShape<value = int64[1] {0}>(n)", n=HUGE)),
        "working it out passes the limit",
    ),
    "a folded Range": (
        lambda: run(shaped_by("t = Range(a, b, c)", a=0, b=2**38, c=1)),
        "working it out passes the limit",
    ),
    "a folded running sum": (
        lambda: run(shaped_by("r = Range(a, b, c) t = CumSum(r, a)", a=0, b=10**7, c=1)),
        "working it out passes the limit",
    ),
    "a constant for the build": (
        lambda: run(
            model("t = Add(a, b) y = Cast<to = 1>(t)", a=[[0]] * 10**5, b=[0] * 10**5), "cpu"
        ),
        "40,000,000,000 bytes",
    ),
    "an intermediate": (lambda: run(summed("t = Tile(x, n)", n=HUGE)), "no room to run.*TiB"),
    "a window": (
        lambda: run(window("MaxPool", kernel_shape=[2**31] * 2, pads=[2**30] * 4)),
        "steps",
    ),
    "a stride": (lambda: run(window("Conv", strides=[2**61] * 2, pads=[2**61] * 4)), "elements"),
    "parts": (
        lambda: run(model("s = SplitToSequence(x) y = SequenceLength(s)", f"float[{10**9}] x")),
        "1,000,000,000 items",
    ),
    "a list": (
        lambda: run(model("s = Expand(one, n) y = Reshape(x, s)", one=[1], n=[10**6])),
        "1,000,000 items",
    ),
    "a cropped Resize": (
        lambda: run(
            model(
                'y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, , n)',
                "float[4096] x",
                roi=np.float32([0, 2]),
                n=[2**31],
            )
        ),
        "no room",
    ),
    "a symbolic power": (lambda: run(squarings(60)), "128 factors"),
    "a size that doubles": (lambda: run(repeated(_THIRDS, "y = Expand(x, s)")), "50,000 parts"),
    "slices that double": (lambda: run(repeated(_CUT, "y = Neg(x)")), "50,000 parts"),
    "a deep size": (lambda: run(repeated(_HALVES * 20, "y = Expand(x, s)")), "128 levels"),
    "saved operators": (lambda: load(lambda x: x.update(operators=[0] * 10**6)), "1,000,000"),
    "saved profiles": (
        lambda: load(lambda x: x.update(profiles=[{"N": [1, 1, n]} for n in range(1, 5000)])),
        "4,999 profiles",
    ),
    "a saved profile": (
        lambda: load(lambda x: x.update(profiles=[{"N": [2**21] * 3}])),
        "elements",
    ),
    "a saved size": (lambda: load(lambda x: x.update(fixed={"N": 2**21})), "elements"),
}
"""What to try, and what its error must say."""


def main():
    run(model("y = Neg(x)"), "cpu")  # The cap is on what comes after the libraries are loaded.
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS,) * 2)
    for name, (attempt, _) in CASES.items():
        start = time.process_time()
        try:
            outcome = f"accepted: {attempt()}"
        except Exception as error:
            outcome = f"refused: {error}" if isinstance(error, dml.GraphDSLError) else repr(error)
        print(json.dumps([name, round(time.process_time() - start, 2), outcome]), flush=True)


if __name__ == "__main__":
    main()
