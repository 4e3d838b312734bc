"""How scopes are written in ONNX files: in our own metadata, in PyTorch's, or in nodes' names."""

import re
from typing import Any

from onnx import GraphProto, NodeProto

from graphdsl.graph.records import ScopePath

PRODUCER = "graphdsl"
_OWN_KEY = "graphdsl.scope"
_PYTORCH_KEY = "pkg.torch.onnx.name_scopes"


def mark(proto: Any, scope: ScopePath) -> None:
    """Record the scope of a node, an initializer or an input in its metadata."""
    if scope:
        proto.metadata_props.add(key=_OWN_KEY, value=".".join(scope))


def marked_scope(proto: Any) -> ScopePath:
    """Return the scope that `mark` recorded."""
    return _split(_metadata(proto, _OWN_KEY))


class FileScopes:
    """The scopes of the nodes and the initializers of a model's main graph."""

    def __init__(self, graph: GraphProto, producer: str) -> None:
        self._is_own = producer == PRODUCER
        self._first_readers = {name: node for node in reversed(graph.node) for name in node.input}

    def of_node(self, node: NodeProto) -> ScopePath:
        if (scope := marked_scope(node)) or self._is_own:
            return scope
        # PyTorch lists the root, each further module around a node by its full name, and the node.
        if names := re.findall(r"'([^']*)'", _metadata(node, _PYTORCH_KEY)):
            return _split(names[-2]) if len(names) > 2 else ()
        return _from_path(node.name)

    def of_initializer(self, name: str, tensor: Any) -> ScopePath:
        """Other producers give an initializer no scope, so it takes its first reader's."""
        if self._is_own:
            return marked_scope(getattr(tensor, "values", tensor))
        return self.of_node(self._first_readers[name]) if name in self._first_readers else ()


def _from_path(name: str) -> ScopePath:
    """Read a name like "/layer1/layer1.0/conv1/Conv", where a list's item repeats the list's."""
    folders = name.partition(";")[0].split("/")[:-1]  # TensorFlow joins fused nodes' names by ";".
    pairs = zip(["", *folders], folders, strict=False)
    return _split(".".join(folder.removeprefix(f"{outer}.") for outer, folder in pairs))


def _metadata(proto: Any, key: str) -> str:
    values = (x.value for x in proto.metadata_props if x.key == key)
    return next((x for x in values if isinstance(x, str)), "")  # Invalid UTF-8 is read as bytes.


def _split(dotted: str) -> ScopePath:
    return tuple(filter(None, dotted.split(".")))
