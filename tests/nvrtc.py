"""Compiles CUDA for real GPUs with NVRTC, which needs neither a GPU nor a driver."""

import os

import pytest

from benchmarks import machine_code


def require_nvrtc():
    """Without NVRTC a test is skipped, except in CI, where it fails."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        reason = f'NVRTC is missing ({error}); run `pip install -e ".[dev]"`'
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """The machine code for sm_`architecture`, and a log with each kernel's registers and spills."""
    require_nvrtc()
    return machine_code.compile_cubin(source, architecture)
