"""Declare a network on a `GraphBuilder`, and run it as fused GPU or CPU kernels."""

import importlib as _importlib
import pkgutil as _pkgutil
import typing as _typing

if _typing.TYPE_CHECKING:
    from graphdsl import functional as functional
    from graphdsl._public import *  # noqa: F403
    from graphdsl._public_tools import *  # noqa: F403
    from graphdsl.graph.members import *  # noqa: F403
    from graphdsl.ops.library import *  # noqa: F403
else:
    # The library is imported when a name is first used, so that `graphdsl --help` need not wait.

    def __getattr__(name):
        # `from graphdsl import submodule` asks here first, and must not start a circle of imports.
        submodules = [module.name for module in _pkgutil.iter_modules(__path__)]  # noqa: F405
        if name == "functional":
            return _importlib.import_module("graphdsl.functional")
        if name not in submodules and name not in _load("_public").NAMES:
            exported = [*_load("_public").__all__, *_load("_public_tools").__all__]
            globals().setdefault("__all__", exported)
        if name not in globals():
            raise AttributeError(f"module 'graphdsl' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        # Without the subpackages, which are internal.
        return [*_load("_public").NAMES, *_load("_public_tools").NAMES]

    def _load(part):
        with _importlib.import_module("graphdsl.garbage").collecting_rarely():
            module = _importlib.import_module(f"graphdsl.{part}")
        for name, value in module.NAMES.items():
            globals().setdefault(name, value)  # A name that a user has patched stays patched.
        return module
