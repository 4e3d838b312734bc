"""Holds an import to the limits on nodes and bytes, which a small file can pass by expanding."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, SparseTensorProto, TensorProto

import graphdsl.limits as limits
from graphdsl.errors import UnsupportedError
from graphdsl.onnx.importer.functions import domain_of
from graphdsl.onnx.importer.reading import holding_type

_INPUTS_TO_A_NODE = 8


class TooManyNodesError(UnsupportedError):
    """Unlike other refusals, this one ends the import at once."""


class Budget:
    """Counts converted nodes and unpacked bytes, with every repetition, and raises past a limit."""

    def __init__(self) -> None:
        self._nodes = self._bytes = 0

    def add(self, nodes: int) -> None:
        self._nodes += nodes
        expect_few_nodes(self._nodes)

    def add_node(self, values: Iterable[Any]) -> None:
        """Count a node with these inputs. One with very many, as a join may have, is several."""
        inputs = sum(len(value) if isinstance(value, list) else 1 for value in values)
        self.add(1 + inputs // _INPUTS_TO_A_NODE)

    def add_tensor(self, tensor: TensorProto | SparseTensorProto) -> None:
        values = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
        if values is tensor and values.data_location == TensorProto.EXTERNAL:
            return
        elements = abs(math.prod(tensor.dims[: limits.RANK]))
        size = elements * holding_type(values.data_type).itemsize
        if self._bytes + size > limits.UNPACKED_BYTES:
            raise UnsupportedError(
                f"with it, the file's tensors pass the limit of {limits.UNPACKED_BYTES:,} bytes"
            )
        self._bytes += size


def expect_few_nodes(count: int) -> None:
    if count > limits.NODES:
        raise TooManyNodesError(
            f"the ONNX model passes the limit of {limits.NODES:,} nodes, counted with its "
            "functions expanded and its loops unrolled"
        )


def expect_small_expansion(nodes: Iterable[NodeProto], local: Mapping[Any, FunctionProto]) -> None:
    """Count the nodes that the model's `local` functions would expand to, without expanding them.

    This catches a chain of functions that each call the next twice.
    """
    sizes: dict[Any, int] = {}

    def size(node: NodeProto, depth: int) -> int:
        if depth > limits.NESTING:
            return 1
        key = domain_of(node), node.op_type, node.overload
        if key not in local:
            # Only one branch of an `If` is read.
            graphs = (x.g for x in node.attribute if x.type == AttributeProto.GRAPH)
            return 1 + min((total(graph.node, depth + 1) for graph in graphs), default=0)
        if key not in sizes:
            sizes[key] = 0  # A function that calls itself is refused later, by name.
            sizes[key] = total(local[key].node, depth + 1)
        return 1 + sizes[key]

    def total(nodes: Iterable[NodeProto], depth: int) -> int:
        count = 0
        for node in nodes:
            expect_few_nodes(count := count + size(node, depth))
        return count

    total(nodes, 0)
