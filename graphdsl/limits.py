"""Limits on the size of a model, which docs/guarantees.md lists.

Each is well above what real models need. They keep a small, damaged file from costing much time or
memory before it is refused.
"""

import contextlib
from collections.abc import Iterator

from graphdsl.errors import GraphDSLError, OutOfMemoryError, UnsupportedError

RANK = 32
"""Axes of a tensor. A reduction has up to twice as many loops, and NumPy allows 64 axes."""
ELEMENTS = 2**40
"""Elements of a tensor. Offsets in bytes then stay far from the end of 64 bits."""
SORTED = 2**32 - 1
"""The length of an axis that is sorted. An index shares a 64-bit word with 32 bits of its key."""
STEPS = 2**50
"""Iterations of all the loops of one primitive, such as the multiplications of a matrix product."""
FACTORS = 128
"""Factors in one term of a symbolic size or an index."""
TERMS = 4096
"""Terms in a product of two symbolic sizes, once it is multiplied out."""
FORMULA = 50_000
"""Parts of a symbolic size when it is written out, which may double with each operator."""
FORMULA_DEPTH = 128
"""Levels of nesting in a symbolic size, which is printed and evaluated by recursion."""
SCOPE_DEPTH = 64
"""Levels of nesting of scopes. Those of a file are cut off at this depth."""
BRANCHING = 96
"""Branches and loops inside one another, which are scheduled and run by recursion."""
PROFILES = 64
"""Optimisation profiles of one model."""
FOLDING = 2**24
"""Elements that constant folding may compute in one import, or in one build."""

NODES = 200_000
"""Nodes of an ONNX model, once its functions are expanded and its loops unrolled."""
NESTING = 48
"""Levels of nesting of an ONNX model's functions and subgraphs, taken together."""
ROUNDS = 256
"""Iterations of a `Loop` or a `Scan` that is unrolled. A longer one is repeated by each run."""
PARTS = 10_000
"""Items in a sequence, a split, or any other list that an ONNX node takes."""
UNPACKED_BYTES = 2**32
"""Bytes of the tensors inside an ONNX file: twice what such a file can hold. A sparse tensor counts
as dense, and one in a function or a loop counts each time that it is read."""

DECLARATIONS = 1_000_000
"""Sources and operators in a saved model. One ONNX node may become several."""


@contextlib.contextmanager
def reporting_exhaustion(task: str) -> Iterator[None]:
    """Turn `MemoryError` and `RecursionError` into the library's errors, which name `task`.

    A model within every limit may still need more memory or stack than there is.
    """
    try:
        yield
    except GraphDSLError:
        raise
    except MemoryError as error:
        # NumPy's own message says how much it asked for.
        raise OutOfMemoryError(f"there is no room to {task}. {error}".strip()) from None
    except RecursionError:
        raise UnsupportedError(
            f"cannot {task}: its formulas are nested too deeply. If they are symbolic sizes, give "
            "the inputs known sizes."
        ) from None
