"""Compiles CUDA for real GPUs and reads the machine code, with neither a GPU nor a driver."""

import functools
import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphdsl.cache import cached
from graphdsl.errors import DeviceError

_OPTIONS = (
    *("-std=c++17", "-lineinfo", "--ptxas-options=-v"),
    # CuPy adds these two to every kernel.
    *("-ftz=true", "--device-as-default-execution-space"),
)
_INSTRUCTION_BYTES = 16
_ADVICE = 'From a checkout, run `pip install -e ".[dev]"`.'


@dataclass(frozen=True)
class Instruction:
    opcode: str
    """With its modifiers, as in LDG.E.128."""
    lines: tuple[int, ...]
    """Its line in the kernel's text, and then those of the calls that it was inlined into."""
    predicate: str
    operands: tuple[str, ...]
    target: int
    """The number of the instruction that it names by a label, or -1."""

    @functools.cached_property
    def name(self) -> str:
        """The opcode without its modifiers, or the U that marks a whole warp's arithmetic."""
        return self.opcode.split(".")[0].removeprefix("U")

    @functools.cached_property
    def modifiers(self) -> frozenset[str]:
        return frozenset(self.opcode.split(".")[1:])

    @property
    def divides(self) -> bool:
        """There is no instruction for it: an integer division starts by rounding its divisor up."""
        return bool(re.fullmatch(r"U?I2F\S*\.RP", self.opcode))


@dataclass(frozen=True)
class MachineCode:
    registers: int
    spilled_bytes: int
    """Of the stores and the loads together."""
    instructions: tuple[Instruction, ...]


def inspect(source: str, architecture: int) -> MachineCode:
    """A kernel as compiled for sm_`architecture`."""

    def build(source: str) -> bytes:
        cubin, log = compile_cubin(source, architecture)
        return f"{log}\0{_disassemble(cubin)}".encode()

    tools = [_package(name).version for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvdisasm")]
    key = repr((tools, _OPTIONS, architecture, source))
    log, listing = cached(key, ".cu", lambda: source, build).decode().split("\0")
    (registers,) = re.findall(r"Used (\d+) registers", log)
    spills = sum(map(int, re.findall(r"(\d+) bytes spill", log)))
    return MachineCode(int(registers), spills, tuple(_instructions(listing)))


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """The machine code for sm_`architecture`, and a log with each kernel's registers and spills."""
    _package("cuda-bindings")
    from cuda.bindings import nvrtc

    def checked(result: tuple[Any, ...]) -> Any:
        status, *values = result
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC failed with {status!r}.")
        return values[0] if values else None

    def read(get_size: Any, get_content: Any) -> bytes:
        content = bytearray(checked(get_size(program)))
        checked(get_content(program, content))
        return bytes(content)

    options = [option.encode() for option in (*_OPTIONS, f"-arch=sm_{architecture}")]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC could not compile for sm_{architecture}:\n{log}")
        return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _package(name: str) -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        raise DeviceError(f"Reading machine code needs {name}. {_ADVICE}") from None


def _disassemble(cubin: bytes) -> str:
    files = _package("nvidia-cuda-nvdisasm").files or ()
    program = next(file.locate() for file in files if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [str(program), "--print-code", "--print-line-info-inline", str(path)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _instructions(listing: str) -> Iterator[Instruction]:
    labelled = re.findall(r"^(\S+):$(?=(?s:.*?)/\*([0-9a-f]{4,})\*/)", listing, re.MULTILINE)
    labels = {label: int(address, 16) // _INSTRUCTION_BYTES for label, address in labelled}
    lines: tuple[int, ...] = ()
    chain: list[int] = []
    for row in listing.splitlines():
        if place := re.match(r'\s*//## File "[^"]*kernel\.cu", line (\d+)', row):
            chain.append(int(place[1]))
        elif found := re.match(r"\s*/\*[0-9a-f]{4,}\*/\s+(?:@(\S+) +)?([\w.]+)(.*);", row):
            lines, chain = tuple(chain) or lines, []
            operands = tuple(filter(None, found[3].replace(".reuse", "").strip().split(", ")))
            label = re.search(r"`\((\S+)\)", found[3])
            target = labels.get(label[1], -1) if label else -1
            yield Instruction(found[2], lines, found[1] or "PT", operands, target)
