"""The part of CuPy that the driver calls, over the simulator, for machines with no GPU.

Its streams do nothing until they are waited for, and pinned memory is scribbled on when dropped,
so a missing wait or an early release gives a wrong result. It is not evidence about CuPy itself.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
import time
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from graphdsl.backends.cuda.driver import KernelText, Launch
from graphdsl.backends.cuda.simulator import SimulatedDriver
from graphdsl.errors import DeviceError, OutOfMemoryError

_simulator = functools.cache(SimulatedDriver)
_streams, _handles, _local = {}, itertools.count(), threading.local()


class Failure(RuntimeError):
    pass


class Event:
    def __init__(self, disable_timing=False):
        self.place = None

    @property
    def done(self):
        return self.place[0].finished >= self.place[1]

    def synchronize(self):
        self.place[0].run_to(self.place[1])


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.work, self.finished = next(_handles), deque(), 0
        self.lock = threading.RLock()
        _streams[self.ptr] = self

    @staticmethod
    def from_external(other):
        return _streams[other.__cuda_stream__()[1]]

    def __enter__(self):
        vars(_local).setdefault("stack", []).append(self)
        return self.use()

    def __exit__(self, *exception):
        _local.stack.pop()
        (_local.stack or [_default])[-1].use()

    def use(self):
        _local.current = self
        return self

    def run_to(self, count):
        with self.lock:
            while self.finished < count:
                self.work[0]()
                self.work.popleft()
                self.finished += 1

    def synchronize(self):
        self.run_to(self.finished + len(self.work))

    def record(self, event=None):
        event = event or Event()
        with self.lock:
            self.work.append(lambda: setattr(event, "time", time.perf_counter()))
            event.place = self, self.finished + len(self.work)
        return event

    def wait_event(self, event):
        self.work.append(functools.partial(event.place[0].run_to, event.place[1]))

    def begin_capture(self, mode):
        pass

    def end_capture(self):
        return SimpleNamespace(launch=lambda stream: stream.work.extend(self.work))


_default = Stream()


def get_current_stream():
    return getattr(_local, "current", _default)


class Pinned:
    def __init__(self, size):
        # The bytes outlive this object, as they do in a pool.
        _pool.append(buffer := np.empty(size, np.uint8))
        self.buffer, self.ptr = buffer, buffer.ctypes.data

    def __del__(self):
        self.buffer[:] = 0xFF


_pool = deque(maxlen=100)


def alloc(size):
    try:
        memory = _simulator().allocate(size)
    except OutOfMemoryError:
        raise MemoryError from None
    return SimpleNamespace(ptr=memory.address, memory=memory)


class ndarray:
    def __init__(self, shape, dtype, pointer):
        self.pointer, self.view = pointer, np.ndarray(shape, dtype, pointer.memory.bytes)

    def __getattr__(self, name):
        if name not in ("shape", "dtype", "strides", "flags", "nbytes"):
            raise AttributeError(name)
        return getattr(self.view, name)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.view.ctypes.data, device_id=0)

    def _viewed(self, view):
        twin = object.__new__(ndarray)
        twin.pointer, twin.view = self.pointer, view
        return twin

    def __getitem__(self, key):
        return self._viewed(self.view[key])

    def transpose(self, *axes):
        return self._viewed(self.view.transpose(*axes))

    def copy(self, order):
        copyto(twin := empty(self.shape, self.dtype), self)
        return twin

    def get(self):
        get_current_stream().synchronize()
        return self.view.copy()

    def __dlpack_device__(self):
        return 2, 0


def empty(shape, dtype):
    return ndarray(shape, dtype, alloc(np.empty(shape, dtype).nbytes))


def copyto(target, source):
    get_current_stream().work.append(lambda: np.copyto(target.view, source.view))


@dataclass
class RawKernel:
    code: str
    name: str
    options: tuple

    def compile(self):
        if self.name != "spin":  # The simulator has no clock.
            try:
                _simulator().compile([KernelText(self.name, self.code, 32, 0)])
            except DeviceError as error:
                raise Failure(error) from None

    def __call__(self, grid, block, arguments, shared_mem, stream):
        assert all(type(argument) is np.int64 for argument in arguments)
        if self.name != "spin":
            text = KernelText(self.name, self.code, *block, shared_mem)
            launch = Launch(*_simulator().compile([text]), *grid, tuple(map(int, arguments)))
            stream.work.append(lambda: _simulator().create_stream().launch([launch]))


def _copy(destination, source, size, kind, stream):
    _streams[stream].work.append(lambda: ctypes.memmove(destination, source, size))


def _properties(index):
    sizes = {"multiProcessorCount": 132, "sharedMemPerBlockOptin": _simulator().card.shared_bytes}
    return {"name": b"stand-in", "major": 9, "minor": 0, **sizes}


cuda = SimpleNamespace(
    Event=Event,
    Stream=Stream,
    Device=contextlib.nullcontext,
    alloc=alloc,
    alloc_pinned_memory=Pinned,
    get_current_stream=get_current_stream,
    get_elapsed_time=lambda start, end: 1000 * (end.time - start.time),
    compiler=SimpleNamespace(CompileException=Failure),
    driver=SimpleNamespace(CUDADriverError=Failure),
    memory=SimpleNamespace(OutOfMemoryError=MemoryError),
    nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
    runtime=SimpleNamespace(
        CUDARuntimeError=Failure,
        getDevice=lambda: 0,
        getDeviceCount=lambda: 1,
        getDeviceProperties=_properties,
        deviceGetAttribute=lambda attribute, index: attribute,
        cudaDevAttrClockRate=1_980_000,
        cudaDevAttrMemoryClockRate=2_619_000,
        cudaDevAttrGlobalMemoryBusWidth=5120,
        memcpyAsync=_copy,
        memcpyDefault=4,
        streamCaptureModeRelaxed=2,
    ),
)
