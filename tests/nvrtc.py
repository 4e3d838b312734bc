"""Compiles CUDA for real GPUs with NVRTC, which needs neither a GPU nor a driver."""

import os

import pytest


def require_nvrtc():
    """The NVRTC bindings. Without them a test is skipped, except in CI, where it fails."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        reason = f'NVRTC is missing ({error}); run `pip install -e ".[dev]"`'
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return nvrtc


def compile_cubin(source: str, architecture: int) -> tuple[bytes, str]:
    """The machine code for sm_`architecture`, and a log with each kernel's registers and spills."""
    nvrtc = require_nvrtc()

    def checked(result):
        status, *values = result
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
        return values[0] if values else None

    def read(get_size, get_content):
        content = bytearray(checked(get_size(program)))
        checked(get_content(program, content))
        return bytes(content)

    options = [
        b"-std=c++17",
        f"-arch=sm_{architecture}".encode(),
        b"--ptxas-options=-v",
        # CuPy adds these two to every kernel.
        b"-ftz=true",
        b"--device-as-default-execution-space",
    ]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, f"sm_{architecture}: {log}"
        return read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)
