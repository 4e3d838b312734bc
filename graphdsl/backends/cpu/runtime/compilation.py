"""Compiles LLVM IR to machine code, several modules at a time.

llvmlite takes one lock round every call. LLVM itself needs none between threads that share no
context and no target machine, so the long last step, which emits the code, is called without it.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import threading
from queue import SimpleQueue
from typing import Any

import llvmlite.binding as llvm

from graphdsl.backends.cpu.codegen.machine import Machine

_LLVM = llvm.ffi.lib
_emission_locks: list[Any] = [threading.Lock() for _ in range(32)]
"""Together these are a readers-writer lock: emitting code holds one, and a fork takes them all."""
_lock_cycle = itertools.cycle(_emission_locks)


class Compilation:
    """Compiles one LLVM module to an object file or to assembly, optionally on another thread."""

    def __init__(
        self, source: str, machine: Machine, *, assembly: bool = False, in_background: bool = False
    ) -> None:
        initialize_llvm(machine.triple)
        self.source = source
        self._outcome: SimpleQueue[bytes | Exception] = SimpleQueue()
        # The collector might free a context before its module, so both are closed by hand.
        with contextlib.ExitStack() as stack:
            context = stack.enter_context(llvm.create_context())
            module = stack.enter_context(llvm.parse_assembly(source, context))
            target = llvm.Target.from_triple(machine.triple).create_target_machine(
                machine.cpu, machine.features, opt=2, jit=True
            )
            _optimize(module, machine, target)
            work = functools.partial(self._emit, module, target, assembly, stack.pop_all())
        if in_background:
            with contextlib.suppress(RuntimeError):  # The system may refuse a thread.
                threading.Thread(target=work, name="graphdsl-compiler").start()
                return
        work()

    def result(self) -> bytes:
        """Wait for the code, and return it. Call this only once."""
        if isinstance(outcome := self._outcome.get(), Exception):
            raise outcome
        return outcome

    def _emit(self, module: Any, target: Any, assembly: bool, owned: contextlib.ExitStack) -> None:
        try:
            with owned, llvm.ffi.OutputString() as message:
                emit = _LLVM.LLVMPY_TargetMachineEmitToMemory._cfn
                with next(_lock_cycle):
                    buffer = emit(target, module, not assembly, message)
                if not buffer:
                    raise RuntimeError(f"LLVM could not compile a kernel: {message}")
                start = _LLVM.LLVMPY_GetBufferStart(buffer)
                self._outcome.put(ctypes.string_at(start, _LLVM.LLVMPY_GetBufferSize(buffer)))
                _LLVM.LLVMPY_DisposeMemoryBuffer(buffer)
        except Exception as error:
            self._outcome.put(error)


def _optimize(module: Any, machine: Machine, target: Any) -> None:
    """Move a module's variables into registers.

    The generators already vectorise and unroll. LLVM's full pipeline takes twice as long and gains
    nothing.
    """
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    passes = _Passes()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))


class _Passes(llvm.ModulePassManager):  # type: ignore[misc]
    """A pass manager that is freed. llvmlite's own leaks, as it inherits an empty `_dispose`."""

    _dispose = llvm.newpassmanagers.NewPassManager._dispose


@functools.cache
def initialize_llvm(triple: str) -> None:
    """Register LLVM's target for a triple. Registering them all pages in 10 MB more of its code."""
    if triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


if hasattr(os, "register_at_fork"):
    # LLVM runs without the GIL, and a child must not inherit it halfway through a change. A fork
    # takes these in reverse, so llvmlite's lock last: an emission may need it to collect garbage.
    for _lock in (_LLVM._lock._lock, *_emission_locks):
        os.register_at_fork(
            before=_lock.acquire,
            after_in_parent=_lock.release,
            after_in_child=_lock._at_fork_reinit,
        )
