"""The worker threads of a CPU device. The scheduling itself is in pool.ll."""

import contextlib
import ctypes
import os
import sys
import threading
import weakref
from importlib import resources

import numpy as np

from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.runtime.cores import Cores, allowed, choose, default_threads, pinned_to
from graphdsl.backends.cpu.runtime.library import load
from graphdsl.backends.cpu.runtime.memory import CACHE_LINES, address, allocate
from graphdsl.backends.interface import Affinity

_WORD = ctypes.c_int64


class Pool:
    """A thread pool. Workers start at the first run that can use them, and end when it is dropped.

    `cores` are those that the threads are pinned to, or None if the system places them.
    """

    def __init__(self, threads: int | None = None, affinity: Affinity | None = None) -> None:
        self.cores = choose(affinity)
        self.threads = threads or default_threads(self.cores or allowed())
        self._workers = _Workers(self.threads, self.cores)
        weakref.finalize(self, self._workers.shut_down)

    def run(self, steps: int, count: int, scratch: int, scratch_bytes: int, shared: bool) -> None:
        """Run `count` records of `%Step` at the address `steps`, with the GIL released."""
        workers = self._workers
        if shared:
            workers.wake()
        if self.cores is None:
            workers.run(workers.address, steps, count, scratch, scratch_bytes)
        else:
            with pinned_to(self.cores):  # The caller does its share of the work.
                workers.run(workers.address, steps, count, scratch, scratch_bytes)


class _Workers:
    """The threads and their shared state, kept apart so that they do not keep the pool alive."""

    def __init__(self, threads: int, cores: Cores | None) -> None:
        source = resources.files(__package__).joinpath("pool.ll").read_text("utf-8")
        self._library = load(source, host(), "run", "serve")
        self.run = ctypes.CFUNCTYPE(None, *[_WORD] * 5)(self._library.address("run"))
        self._serve = ctypes.CFUNCTYPE(None, _WORD, _WORD)(self._library.address("serve"))
        self._count, self._cores = threads, cores
        self._state = allocate((2 + threads) * CACHE_LINES).view(np.int64)
        self.address = address(self._state)
        self._is_shut_down = False
        self.reset()
        _all_workers.add(self)

    def reset(self) -> None:
        """Clear the state and forget the threads, as a forked process has none of them."""
        self._state[:] = 0
        self._state[:2] = self._count, _yield_function()
        self._threads: list[tuple[threading.Thread, threading.Lock]] = []
        self._spawning = threading.Lock()

    def wake(self) -> None:
        if len(self._threads) + 1 < self._count and not self._is_shut_down:
            self._spawn()
        # Each lock is a binary semaphore, so a worker on its way to sleep cannot miss this run.
        for _, wakeup in self._threads:
            if wakeup.locked():
                with contextlib.suppress(RuntimeError):  # Another run has just released it.
                    wakeup.release()

    def shut_down(self) -> None:
        self._is_shut_down = True
        self.wake()
        for thread, _ in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join()

    def _spawn(self) -> None:
        # A new thread inherits the affinity of the thread that starts it.
        with self._spawning, pinned_to(self._cores) if self._cores else contextlib.nullcontext():
            for number in range(1 + len(self._threads), self._count):
                wakeup, name = threading.Lock(), f"graphdsl-{number}"
                thread = threading.Thread(
                    target=self._work, args=(number, wakeup), name=name, daemon=True
                )
                # Listed first, or Ctrl-C could leave two workers with one number and one scratch.
                self._threads.append((thread, wakeup))
                with contextlib.suppress(RuntimeError):  # If it cannot start, others do its work.
                    thread.start()

    def _work(self, number: int, wakeup: threading.Lock) -> None:
        while wakeup.acquire() and not self._is_shut_down:
            self._serve(self.address, number)


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _reset_after_fork() -> None:
    for workers in _all_workers:
        workers.reset()


_all_workers: weakref.WeakSet[_Workers] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
