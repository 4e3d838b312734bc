"""What `x.__array_namespace__()` gives to code that is written for any library's arrays.

It has NumPy's names, which include those of the array API standard, and which dispatch on
expressions. Only `asarray` is its own, since NumPy's would ask an expression for its values.
"""

from typing import Any

import numpy as np

from graphdsl.numpy_api.operands import as_type
from graphdsl.ops.core.expression import Expression


def asarray(obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Any:
    """Return an expression as it is, or cast. Anything else becomes a NumPy array."""
    if isinstance(obj, Expression):
        return as_type(obj, dtype)
    return np.asarray(obj, dtype, device=device, copy=copy)


def __getattr__(name: str) -> Any:
    if name.startswith("_") and not name.startswith("__array"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(np, name)
