"""Loads machine code into the process, from the cache or by compiling it."""

import ctypes
import functools
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

import graphdsl.cache as cache
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.runtime.compilation import Compilation, initialize_llvm
from graphdsl.ir.functions import MATHS

_LIBRARIES_PER_LINKER = 32
"""A linker keeps 8 KB for each library that it ever held, so each is used for only a few."""


class Library:
    """Compiled code, which stays in memory as long as this object does."""

    _numbers = itertools.count()

    def __init__(self, binary: bytes, exports: Sequence[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name, address in _maths_symbols().items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        number = next(self._numbers)
        self._linker = _linker(number // _LIBRARIES_PER_LINKER)
        self._tracker = builder.link(self._linker, f"library{number}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])


@functools.cache
def _maths_symbols() -> dict[str, int]:
    """Return the maths functions to link on Windows, where a search may find an obsolete libc."""
    if sys.platform != "win32":
        return {}
    library = ctypes.CDLL("ucrtbase")
    names = [name + suffix for name in (*MATHS, "fmod") for suffix in ("", "f")]
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names}


_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()


def load(source: str, machine: Machine, *exports: str) -> Library:
    """Return the library for one text of LLVM IR."""
    return load_all({source: lambda: source}, machine, exports)[source]


def load_all(
    writers: Mapping[str, Callable[[], str]],
    machine: Machine,
    exports: Sequence[str],
    threads: int = 1,
) -> dict[str, Library]:
    """Return a library for each key of `writers`, compiling on up to `threads` cores.

    A key describes everything that affects its code. Its writer gives the LLVM IR, and is called
    only if that code is neither in this process nor in the cache.
    """
    toolchain = f"llvmlite {llvmlite.__version__} {llvm.llvm_version_info} {machine} "
    libraries: dict[str, Library] = {}
    pending: deque[tuple[str, Compilation]] = deque()

    def link(key: str, binary: bytes) -> None:
        libraries[key] = _loaded.setdefault(toolchain + key, Library(binary, exports))

    def finish_oldest() -> None:
        key, compilation = pending.popleft()
        binary = compilation.result()
        cache.write_kernel(toolchain + key, binary, compilation.source, ".ll")
        link(key, binary)

    for key, write in writers.items():
        if library := _loaded.get(toolchain + key):
            libraries[key] = library
        elif binary := cache.read(toolchain + key, "kernels"):
            link(key, binary)
        else:
            pending.append((key, Compilation(write(), machine, in_background=threads > 1)))
            # More are in flight than there are threads, so a long one leaves no core idle.
            if len(pending) > 2 * threads:
                finish_oldest()
    while pending:
        finish_oldest()
    return libraries


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """Return an ORC JIT, which raises for a missing symbol where MCJIT would end the process."""
    initialize_llvm(llvm.get_process_triple())
    return llvm.create_lljit_compiler()
