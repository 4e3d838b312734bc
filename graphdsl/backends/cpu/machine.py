"""The processor that code is generated for, and LLVM's part in turning text into functions."""

import functools
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from graphdsl.backends.cache import cached


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str
    """As LLVM spells them: "+avx2,-avx512f"."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @functools.cached_property
    def lanes(self) -> int:
        """How many float32 a vector register holds."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @functools.cached_property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or not self.triple.startswith("x86") else 16


@functools.cache
def host() -> Machine:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Not every system tells; the processor's name still implies most.
        features = ""
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class Library:
    """Compiled code, which stays in memory as long as this object does."""

    _numbers = itertools.count()

    def __init__(self, source: str, machine: Machine, exports: tuple[str, ...]) -> None:
        toolchain = f"llvmlite {llvmlite.__version__} {machine}"
        binary = cached(source, ".ll", toolchain, lambda: compile_object(source, machine))
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        self._tracker = builder.link(_linker(), f"library{next(self._numbers)}")

    def address(self, name: str) -> int:
        return int(self._tracker[name])


_loaded: weakref.WeakValueDictionary[tuple[str, Machine], Library] = weakref.WeakValueDictionary()


def load(source: str, machine: Machine, *exports: str) -> Library:
    """Equal kernels, such as those of repeated layers, are compiled and loaded once."""
    library = _loaded.get((source, machine))
    return library or _loaded.setdefault((source, machine), Library(source, machine, exports))


def compile_object(source: str, machine: Machine, *, assembly: bool = False) -> Any:
    """An object file's bytes, or the assembly text.

    The generators already vectorise and unroll, so variables only need moving into registers.
    LLVM's full pipeline takes twice as long and gains nothing.
    """
    target = _target_machine(machine)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return target.emit_assembly(module) if assembly else target.emit_object(module)


@functools.cache
def _target_machine(machine: Machine) -> Any:
    _initialize()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, jit=True)


@functools.cache
def _linker() -> Any:
    """ORC, which raises an error for a missing symbol where MCJIT would end the process."""
    _initialize()
    return llvm.create_lljit_compiler()


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
