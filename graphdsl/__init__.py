"""Declare a network on a `GraphBuilder`, and run it as fused GPU or CPU kernels."""

import importlib as _importlib
import pkgutil as _pkgutil
import typing as _typing

if _typing.TYPE_CHECKING:
    from graphdsl._public import *  # noqa: F403
    from graphdsl.graph.members import *  # noqa: F403
    from graphdsl.ops.library import *  # noqa: F403
else:
    # The library is imported when a name is first used, so that `graphdsl --help` need not wait.

    def __getattr__(name):
        # `from graphdsl import submodule` asks here first, and must not start a circle of imports.
        if all(module.name != name for module in _pkgutil.iter_modules(__path__)):  # noqa: F405
            _load()
        if name not in globals():
            raise AttributeError(f"module 'graphdsl' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return list(_load())  # Without the subpackages, which are internal.

    def _load():
        public = _importlib.import_module("graphdsl._public")
        for name, value in {**public.NAMES, "__all__": public.__all__}.items():
            globals().setdefault(name, value)  # A name that a user has patched stays patched.
        return public.NAMES
