"""Compiles CUDA for real GPUs with NVRTC, which needs neither a GPU nor a driver."""

import importlib.metadata

from benchmarks.kernels import machine_code
from tests.support import missing

_ADVICE = 'run `pip install -e ".[dev]"`'


def require_nvrtc():
    """Without NVRTC a test is skipped, except in CI, where it fails."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        missing(f"NVRTC is missing ({error}); {_ADVICE}")


def require_disassembler():
    """Reading machine code needs the wheels of NVRTC and nvdisasm. A CUDA toolkit does not do."""
    require_nvrtc()
    for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvdisasm"):
        try:
            importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            missing(f"{name} is not installed; {_ADVICE}")


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """The machine code for sm_`architecture`, and a log with each kernel's registers and spills."""
    require_nvrtc()
    return machine_code.compile_cubin(source, architecture)
