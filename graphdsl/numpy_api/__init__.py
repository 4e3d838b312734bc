"""NumPy's vocabulary for expressions, written with the operators and adding no record of its own.

NumPy hands a call that involves an `Expression` to its `__array_function__` or `__array_ufunc__`,
which pass it on to this package. Each family of functions enters itself in the table of
`dispatch.py`, under NumPy's names.
"""

from graphdsl.numpy_api import (  # noqa: F401
    creation,
    elementwise,
    joining,
    products,
    reductions,
    selection,
    signals,
    sorting,
    views,
)
from graphdsl.numpy_api import namespace as namespace
from graphdsl.numpy_api.dispatch import call, call_function
from graphdsl.numpy_api.indexing import subscript
from graphdsl.numpy_api.ufuncs import call_ufunc

__all__ = ["call", "call_function", "call_ufunc", "subscript"]
