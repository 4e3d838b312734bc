"""The `Driver` and `Stream` contracts, on the simulator and on a real GPU."""

import functools
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cuda import cupy_stream
from graphdsl.backends.cuda.backend import CudaBackend
from graphdsl.backends.cuda.cupy_driver import SPIN, CupyDriver
from graphdsl.backends.cuda.driver import Card, KernelText, Launch
from graphdsl.errors import DeviceError, OutOfMemoryError
from tests.backends.cuda import lazy_cupy
from tests.backends.cuda.launching import PTX, run, to_device, to_host
from tests.nvrtc import compile_cubin
from tests.support import build

ADD = """
extern "C" __global__ void add(long long* out, const long long* in, long long amount) {
  int i = blockIdx.x * 32 + threadIdx.x;
  out[i] = in[i] + amount * gridDim.x;
}
"""


@pytest.fixture
def cupy(driver):
    if not isinstance(driver, CupyDriver):
        pytest.skip("the simulator's streams queue nothing")
    return driver.cupy


@pytest.fixture
def stream(driver):
    return driver.create_stream()


@pytest.fixture(scope="module")
def add(driver):
    return driver.compile([KernelText("add", PTX + ADD, 32, 0)])[0]


@pytest.mark.parametrize("size", [0, 3, 3_000_001])
def test_an_upload_is_unaffected_by_later_changes_to_the_array(driver, stream, size):
    expected = np.random.default_rng(0).integers(1, 255, size, np.uint8)
    array = expected.copy()
    memory = to_device(driver, stream, array)
    array[:] = 0
    assert memory.address % 16 == 0
    np.testing.assert_array_equal(to_host(stream, memory, size, np.uint8), expected)


def test_launches_run_in_order_with_64_bit_arguments(driver, stream, add):
    values = np.arange(96, dtype=np.int64)
    first, second, third = (to_device(driver, stream, values) for _ in range(3))
    stream.launch(
        [
            Launch(add, 3, (second.address, first.address, 2**40)),
            Launch(add, 3, (third.address, second.address, -1)),
        ]
    )
    np.testing.assert_array_equal(to_host(stream, third, 96, np.int64), values + 3 * 2**40 - 3)


def test_a_capture_runs_only_when_called_and_reads_current_memory(driver, stream, add):
    values = np.arange(32, dtype=np.int64)
    source, target = (to_device(driver, stream, values) for _ in range(2))
    launches = [Launch(add, 1, (target.address, source.address, 5))]
    replay = stream.capture(launches)
    launches.clear()
    np.testing.assert_array_equal(to_host(stream, target, 32, np.int64), values)
    for scale in (2, 3):
        stream.upload(source.address, values * scale)
        replay()
        np.testing.assert_array_equal(to_host(stream, target, 32, np.int64), values * scale + 5)


def test_threads_launch_and_capture_on_their_own_streams(driver, add):
    values = np.arange(3200, dtype=np.int64)

    def work(amount):
        stream = driver.create_stream()
        source, target = (to_device(driver, stream, values) for _ in range(2))
        stream.capture([Launch(add, 100, (target.address, source.address, amount))])()
        return to_host(stream, target, values.shape, np.int64)

    with ThreadPoolExecutor(4) as pool:
        for amount, result in enumerate(pool.map(work, range(24))):
            np.testing.assert_array_equal(result, values + 100 * amount)


@pytest.mark.parametrize(
    ("view", "copied"),
    [
        pytest.param(lambda array: array, False, id="whole"),
        pytest.param(lambda array: array[1:], True, id="misaligned"),
        pytest.param(lambda array: array[:, ::2], True, id="strided"),
        pytest.param(lambda array: array.transpose(1, 0), True, id="transposed"),
    ],
)
def test_gpu_arrays_of_any_strides_are_read_and_written(driver, stream, view, copied):
    values = np.arange(20, dtype=np.float32).reshape(4, 5)
    memory = to_device(driver, stream, values)
    stream.synchronize()
    array = driver.as_array(memory, (4, 5), np.float32)
    assert (array.shape, array.dtype, array.__dlpack_device__()) == ((4, 5), np.float32, (2, 0))

    borrowed = stream.borrow(view(array))
    assert borrowed.address % 16 == 0
    assert (borrowed.address != memory.address) == copied
    packed = to_host(stream, borrowed, view(values).shape, np.float32)
    np.testing.assert_array_equal(packed, view(values))

    negated = to_device(driver, stream, -packed)
    stream.copy_into(view(array), negated.address)
    stream.synchronize()
    view(values)[...] *= -1
    np.testing.assert_array_equal(array.get(), values)


def test_kernels_write_straight_into_an_out_array_that_suits_them(cuda_device, monkeypatch):
    driver, copies = cuda_device._backend.driver, []
    kind = type(stream := driver.create_stream())
    copy_into = kind.copy_into
    monkeypatch.setattr(kind, "copy_into", lambda *given: copies.append(copy_into(*given)))
    model = build(cuda_device, lambda x: (x + 1, x + 2), (4,))
    memory = to_device(driver, stream, np.zeros(20, np.float32))
    stream.synchronize()
    array = driver.as_array(memory, (20,), np.float32)
    model(array[:4], out=(array[4:8], array[8:12]))
    assert not copies
    model(array[4:8], out=(array[12::2], array[13::2]))
    assert len(copies) == 2
    for out in [(array[:4], array[4:8]), (array[4:8], array[7:11]), (array[3:11:2], None)]:
        with pytest.raises(dml.ArgumentError, match="overlaps an input or another output"):
            model(array[:4], out=out)
    np.testing.assert_array_equal(array.get(), [0] * 4 + [1] * 4 + [2] * 4 + [2, 3] * 4)


def test_a_gpu_array_keeps_its_memory_alive(driver, stream):
    array = driver.as_array(to_device(driver, stream, np.array(7, np.int32)), (), np.int32)
    stream.synchronize()
    other = to_device(driver, stream, np.array(8, np.int32))
    assert (to_host(stream, other, (), np.int32), array.get()) == (8, 7)


def test_uploads_far_ahead_of_the_gpu_all_arrive(driver, stream, monkeypatch):
    monkeypatch.setattr(cupy_stream, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(cupy_stream, "_MOST_PINNED_BYTES", 4096)
    values, memory = np.arange(20 * 333).reshape(20, 333), driver.allocate(8 * 20 * 333)
    stream.delay(0.01)
    for number, row in enumerate(values):
        stream.upload(memory.address + number * row.nbytes, row)
    np.testing.assert_array_equal(to_host(stream, memory, values.shape, values.dtype), values)


def test_regions_overlap_only_where_elements_do(driver, stream):
    array = driver.as_array(driver.allocate(256), (8, 8), np.float32)
    views = [array[:4], array[4:], array[3:5], array[:, ::2], array[:, 1::2], array[:0]]
    top, bottom, middle, even, odd, nothing = regions = list(map(stream.locate, views))
    assert [region.is_direct for region in regions[:5]] == [True, True, True, False, False]
    assert [top.overlaps(x) for x in (bottom, middle, even, nothing)] == [False, True, True, False]
    assert not even.overlaps(odd)


def test_each_action_is_timed_and_has_run(driver, stream, add):
    memory = to_device(driver, stream, np.zeros(32, np.int64))
    action = functools.partial(stream.launch, [Launch(add, 1, (memory.address, memory.address, 1))])
    stream.delay(1e-3)
    seconds = stream.time([action] * 3)
    assert len(seconds) == 3
    assert min(seconds) > 0
    np.testing.assert_array_equal(to_host(stream, memory, 32, np.int64), 3)


def test_speeds_are_in_cycles_and_bytes_a_second(driver):
    cycles, traffic = driver.speeds()
    assert 1e8 < cycles < 1e10 < traffic < 1e14


def test_order_holds_from_stream_to_stream(driver, stream, cupy, add):
    memories = [to_device(driver, stream, np.zeros(32, np.int64)) for _ in range(5)]
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    def step(number):
        stream.delay(0.02 / number)
        addresses = memories[number].address, memories[number - 1].address
        stream.capture([Launch(add, 1, (*addresses, 1))])()

    step(1)
    with stream.inside(first):
        step(2)
    with stream.inside(second.ptr):
        step(3)
    with second:
        np.testing.assert_array_equal(driver.as_array(memories[3], (32,), np.int64).get(), 3)
    with stream.inside(0):
        step(4)
    np.testing.assert_array_equal(to_host(stream, memories[4], 32, np.int64), 4)


def test_a_stream_that_the_user_chose_with_use_stays_current(stream, cupy):
    before, chosen = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True).use()
    try:
        stream.delay(0)
        with stream.inside(0):
            stream.delay(0)
        assert cupy.cuda.get_current_stream() is chosen
    finally:
        before.use()


def test_an_array_is_read_after_the_work_in_the_current_stream(driver, stream, cupy):
    memory, producer = to_device(driver, stream, np.zeros(8)), driver.create_stream()
    stream.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        with producer.inside(cupy.cuda.get_current_stream()):
            producer.delay(0.02)
            producer.upload(memory.address, np.ones(8))
        region = stream.locate(driver.as_array(memory, (8,), np.float64))
    np.testing.assert_array_equal(to_host(stream, region, 8, np.float64), 1)


def test_keeping_never_waits_and_lets_go_once_the_work_is_done(stream, cupy):
    caller = cupy.cuda.Stream(non_blocking=True)
    with stream.inside(caller):
        stream.delay(0.5)
        event, kept = caller.record(), weakref.ref(array := np.ones(1))
        for _ in range(300):
            stream.keep(array)
        del array
        assert not event.done
        assert kept() is not None
        stream.keep(*range(100))
        caller.synchronize()
        stream.keep(*range(100))
    assert kept() is None


def test_a_dropped_stream_finishes_its_work_and_lets_go(driver, cupy, add):
    stream = driver.create_stream()
    memory = to_device(driver, stream, np.zeros(32, np.int64))
    replay = stream.capture([Launch(add, 1, (memory.address, memory.address, 1))])
    replay()
    stream.keep(replay)
    kept = weakref.ref(replay)
    del stream, replay
    gc.collect()
    assert kept() is None
    np.testing.assert_array_equal(driver.as_array(memory, (32,), np.int64).get(), 1)


def test_a_chain_of_runs_in_a_callers_stream_never_waits(driver, stream, cupy):
    device, caller = dml.Device("reference"), cupy.cuda.Stream(non_blocking=True)
    device._backend = CudaBackend(driver, isolated=False)
    context = build(device, lambda x: x + 1, (8,)).create_context()
    memories = [to_device(driver, stream, np.zeros(8, np.float32)) for _ in range(2)]
    stream.synchronize()
    a, b = (driver.as_array(memory, (8,), np.float32) for memory in memories)
    for _ in range(60):
        a, b = context(a, out=b, stream=caller), a
    if cupy is lazy_cupy:
        assert caller.finished == 0
    with caller:
        np.testing.assert_array_equal(a.get(), 60)
    np.testing.assert_array_equal(context(a).get(), 61)
    np.testing.assert_array_equal(context(np.ones(8), stream=caller), 2)


def test_a_pytorch_tensor_is_read_after_its_own_stream(stream, cupy):
    if cupy is lazy_cupy or not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("it needs PyTorch with a real GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        region = stream.locate(torch.ones(8, device="cuda", requires_grad=True) * 3)
    np.testing.assert_array_equal(to_host(stream, region, 8, np.float32), 3)


def test_the_pause_compiles_for_real_gpus():
    assert compile_cubin(SPIN, 75)[0].startswith(b"\x7fELF")


def test_too_large_an_allocation_names_its_size(driver):
    with pytest.raises(OutOfMemoryError, match="1,000,000,000,000,000 bytes"):
        driver.allocate(10**15)


def test_a_compile_error_names_the_kernel_and_the_cause(driver):
    source = 'extern "C" __global__ void broken(float* out) { *out = undeclared; }'
    with pytest.raises(DeviceError, match=r"(?s)'broken'.*undeclared"):
        driver.compile([KernelText("broken", source, 32, 0)])


def test_a_block_can_use_all_the_shared_memory_of_the_card(driver):
    source = """
    extern "C" __global__ void mirror(int* out, long long bytes) {
      int* last = reinterpret_cast<int*>(shared_memory() + bytes) - 1024;
      last[threadIdx.x] = threadIdx.x;
      __syncthreads();
      out[threadIdx.x] = last[1023 - threadIdx.x];
    }
    """
    size, out = driver.card.shared_bytes, np.zeros(1024, np.int32)
    result = run(driver, "mirror", source, out, threads=1024, shared_bytes=size, scalars=[size])
    np.testing.assert_array_equal(result, np.arange(1024)[::-1])


def pretend_cupy(monkeypatch, *, major=9, fails=None):
    """Stand in for the few calls that CupyDriver makes to find a card."""

    def answer(name, value):
        if name == fails:
            raise RuntimeError(f"{name} is broken")
        return value

    properties = {"name": b"Card", "major": major, "minor": 0}
    properties |= {"multiProcessorCount": 10, "sharedMemPerBlockOptin": 65536}
    runtime = SimpleNamespace(
        CUDARuntimeError=RuntimeError,
        getDeviceCount=lambda: answer("driver", 1),
        getDeviceProperties=lambda index: properties,
    )
    nvrtc = SimpleNamespace(getVersion=lambda: answer("nvrtc", (13, 0)))
    cuda = SimpleNamespace(runtime=runtime, nvrtc=nvrtc)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))


def test_a_real_card_is_described(monkeypatch):
    pretend_cupy(monkeypatch)
    assert CupyDriver().card == Card("Card", 90, 10, 65536)


@pytest.mark.parametrize(
    ("machine", "index", "message"),
    [
        ({"fails": "driver"}, 0, "needs an NVIDIA GPU.*driver is broken"),
        ({"fails": "nvrtc"}, 0, "cannot load NVRTC.*pip install"),
        ({"major": 7}, 0, "Card is sm_70.*sm_75"),
        ({}, 1, "no GPU 1"),
    ],
)
def test_an_unusable_gpu_says_what_is_missing(monkeypatch, machine, index, message):
    pretend_cupy(monkeypatch, **machine)
    with pytest.raises(DeviceError, match=message):
        CupyDriver(index)


def test_missing_cupy_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r'pip install "\.\[cuda12\]"'):
        CupyDriver()
