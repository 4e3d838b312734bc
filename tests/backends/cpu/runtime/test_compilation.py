"""Kernels are compiled on several cores at once."""

import ctypes
import subprocess
import sys
import threading

import pytest

from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.runtime.compilation import Compilation
from graphdsl.backends.cpu.runtime.library import load_all


def returning(number):
    return f"define i64 @kernel() {{\n  ret i64 {number}\n}}"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHDSL_CACHE", str(tmp_path))


def results_of(numbers, threads):
    writers = {f"returns {x}": lambda x=x: returning(x) for x in numbers}
    libraries = load_all(writers, host(), ["kernel"], threads)
    return [ctypes.CFUNCTYPE(ctypes.c_int64)(libraries[x].address("kernel"))() for x in writers]


@pytest.mark.parametrize("threads", [1, 2, 40])
def test_each_key_gets_its_own_code(threads):
    numbers = range(100 * threads, 100 * threads + 50)
    assert results_of(numbers, threads) == list(numbers)


def test_the_code_is_the_same_from_a_background_thread():
    here, there = (Compilation(returning(7), host(), in_background=x) for x in (False, True))
    assert here.result() == there.result()


def test_a_build_goes_on_when_the_system_refuses_a_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert results_of([-1, -2], 2) == [-1, -2]


def test_an_interrupted_build_can_be_made_again():
    def interrupt():
        raise KeyboardInterrupt

    writers = {f"returns {x}": lambda x=x: returning(x) for x in (-3, -4)}
    with pytest.raises(KeyboardInterrupt):
        load_all(writers | {"last": interrupt}, host(), ["kernel"], 2)
    assert results_of([-3, -4], 2) == [-3, -4]


def test_a_device_pages_in_no_other_processors_back_end():
    script = "import graphdsl, llvmlite.binding as llvm; graphdsl.Device('cpu')\n"
    script += "llvm.Target.from_triple('riscv64-unknown-linux-gnu')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "RuntimeError: No available targets" in done.stderr
