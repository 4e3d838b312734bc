"""Assembles a script: its imports, `declare`, `build` and the main block."""

import re
from collections.abc import Mapping

from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Source
from graphdsl.ir.tensor import Array, is_bfloat16
from graphdsl.runtime.manifest import Saved
from graphdsl.tools.script.blocks import BlockWriter
from graphdsl.tools.script.body import Body
from graphdsl.tools.script.layout import Brackets, Code, call, prefixed, statement
from graphdsl.tools.script.literals import formula, literal, quoted

_SIZE = '''\
def size(formula):
    """A symbolic size, which can go wherever a number can."""
    return dml.TensorDesc("int64", [formula]).sizes[0]
'''
_EXTREME = '''\
def extreme(choose, a, b):
    """The `min` or the `max` of two sizes, which may be symbolic."""
    # A formula must have a symbol, even if its value turns out to be known.
    return size(f"{choose.__name__}({a}, {b}) + spare") - size("spare")
'''
_LOAD = """\
    with np.load(Path(__file__).with_suffix(".npz")) as file:
        arrays = dict(file)
"""
_RETYPE = """\
    # NumPy saves bfloat16 as two bytes with no type.
    arrays |= {name: x.view(bfloat16) for name, x in arrays.items() if x.dtype == "V2"}
"""
_WEIGHT = """
    def weight(name):
        return builder.weight(name, arrays[name])
"""
_MAIN = """\
if __name__ == "__main__":
    print(build().explain())
"""


def write_module(saved: Saved) -> tuple[str, Mapping[str, Array]]:
    """Return the script's text, and the arrays that it expects in the .npz file beside it."""
    body = _write_body(saved.network, saved.weights)
    declare = "def declare(device=None):\n"
    declare += '    """The network, on a builder that you can add to."""\n'
    declare += "    builder = dml.GraphBuilder(device)\n"
    declare += _LOAD * bool(body.arrays) + _RETYPE * _has_bfloat16(body)
    declare += _WEIGHT * ("weight" in body.helpers)
    declare += "\n".join(["", *body.lines, "    return builder", ""])
    functions = [_SIZE] * ("size" in body.helpers) + [_EXTREME] * ("extreme" in body.helpers)
    functions += [declare, _build(saved), _MAIN]
    return "\n\n".join([_header(body), *functions]), body.arrays


def _write_body(network: Network, weights: Mapping[Source, Array]) -> Body:
    body = Body(network, weights)
    for declaration in network.declarations:
        if isinstance(subject := declaration.subject, Source):
            body.declare(subject, *declaration.results.values())
    BlockWriter(network, body).write()
    body.enter(())
    for _, requirement in network.further_requirements:
        # The public interface has no way to state a condition, so the reader is told of it.
        for condition in requirement.conditions:
            if not isinstance(condition, int):
                body.lines.append("    # The network is valid only where this is not negative:")
                body.lines.append(f"    # {formula(condition)[1:-1].replace(' ', '')}")
    for name, tensor in network.outputs.items():
        body.add(call("builder.output", quoted(name), body.values[tensor]))
    for state in (x for x in network.states if x.is_updated):
        body.add(call("builder.update", quoted(state.name), body.values[state.update]))
    return body


def _has_bfloat16(body: Body) -> bool:
    return any(is_bfloat16(array.dtype) for array in body.arrays.values())


def _header(body: Body) -> str:
    summary = "A network, written out by graphdsl."
    if body.arrays:
        summary += " Its weights are in the .npz file beside it."
    code = re.sub(r'"[^"]*"|#.*', "", "\n".join(body.lines))
    lines = [f'"""{summary}"""', ""]
    if body.arrays:
        lines += ["from pathlib import Path", ""]
    if body.arrays or re.search(r"\bnp\.", code):
        # Whether graphdsl sorts beside NumPy or after it depends on the project around the script.
        lines += ["import numpy as np", *["from ml_dtypes import bfloat16"] * _has_bfloat16(body)]
        lines += ["", "# isort: split", ""]
    return "\n".join([*lines, "import graphdsl as dml", ""])


def _build(saved: Saved) -> str:
    """Return the text of `build`, which applies the model's precision, profiles and fixed sizes."""

    def by_symbol(values: Mapping[str, object]) -> Code:
        items = [prefixed(f"{quoted(name)}: ", literal(x)) for name, x in values.items()]
        return Brackets("{", items, "}")

    options: list[Code] = []
    if saved.precision != "float32":
        options.append(f"precision={quoted(saved.precision)}")
    if saved.profiles:
        # The model is specialised afterwards, so until then each profile must hold those sizes.
        fixed = {str(symbol): size for symbol, size in saved.fixed.items()}
        ranges = ({str(key): x for key, x in each.of.items()} | fixed for each in saved.profiles)
        options.append(
            Brackets("profiles=[", [call("dml.Profile", by_symbol(x)) for x in ranges], "]")
        )
    lines = ["def build(device=None):", '    """The compiled model."""']
    lines += statement("builder = declare(device)")
    lines += statement(call(f"{'model =' if saved.fixed else 'return'} builder.build", *options))
    if saved.fixed:
        sizes = by_symbol({str(symbol): size for symbol, size in saved.fixed.items()})
        lines += statement(prefixed("sizes = ", sizes))
        lines += statement("return model.specialize(**sizes)")
    return "\n".join([*lines, ""])
