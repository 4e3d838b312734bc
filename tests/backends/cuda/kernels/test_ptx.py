"""The wrappers in `ptx.cuh`, on the simulator and through CuPy."""

import numpy as np
import pytest

from benchmarks.kernels.machine_code import inspect
from graphdsl.backends.cuda.codegen.syntax import type_name
from tests.backends.cuda.launching import PTX, run
from tests.nvrtc import compile_cubin, require_disassembler

# One warp multiplies A [16, K] by the transpose of B [8, K], through two stages of shared memory.
TILE = """
extern "C" __global__ void __launch_bounds__(32)
tile(float* __restrict__ out, const Half* a, const Half* b, long long depth) {
  auto stages = reinterpret_cast<Half(*)[24][16]>(shared_memory());
  int lane = threadIdx.x, row = lane % 16, column = lane / 16 * 8;
  auto fetch = [&](int step) {
    if (step * 16 < depth) {
      copy_async(&stages[step % 2][row][column], a + row * depth + step * 16 + column);
      if (row < 8) {
        copy_async(&stages[step % 2][16 + row][column], b + row * depth + step * 16 + column);
      }
    }
    commit_copies();
  };
  float sums[4] = {};
  fetch(0);
  for (int step = 0; step * 16 < depth; ++step) {
    fetch(step + 1);
    wait_for_copies<1>();
    __syncthreads();
    unsigned a_fragment[4], b_fragment[2];
    load_matrices(a_fragment, &stages[step % 2][row][column]);
    load_matrices(b_fragment, &stages[step % 2][16 + lane % 8][row / 8 * 8]);
    multiply_add<Half, 2>(sums, a_fragment, b_fragment);
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) out[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = sums[i];
}
"""

# One warp adds A [16, K] times the transpose of B [8, K] to the sums, straight from global memory.
BYTES = """
extern "C" __global__ void bytes(unsigned* out, const unsigned* a, const unsigned* b) {
  int g = threadIdx.x / 4, t = threadIdx.x % 4, row = 4 * PACKETS;
  unsigned sums[4], a_words[2 * PACKETS], b_words[PACKETS];
  for (int i = 0; i < 2 * PACKETS; ++i) a_words[i] = a[(g + i % 2 * 8) * row + i / 2 * 4 + t];
  for (int i = 0; i < PACKETS; ++i) b_words[i] = b[g * row + 4 * i + t];
  for (int i = 0; i < 4; ++i) sums[i] = out[(g + i / 2 * 8) * 8 + 2 * t + i % 2];
  multiply_add<Input, PACKETS, Filter>(sums, a_words, b_words);
  for (int i = 0; i < 4; ++i) out[(g + i / 2 * 8) * 8 + 2 * t + i % 2] = sums[i];
}
"""

CONVERT = """
extern "C" __global__ void widen(float* out, const Half* in) {
  int i = blockIdx.x * 32 + threadIdx.x;
  out[i] = to_float(in[i]);
}
extern "C" __global__ void narrow_float32(Half* out, const unsigned* in) {
  int i = blockIdx.x * 32 + threadIdx.x;
  out[i] = to_half(bit_cast<float>(in[i]));
}
extern "C" __global__ void narrow_float64(Half* out, const double* in) {
  int i = blockIdx.x * 32 + threadIdx.x;
  out[i] = to_half(in[i]);
}
"""

SHUFFLE = """
extern "C" __global__ void shuffle(double* out, const double* in) {
  double value = in[threadIdx.x];
  out[threadIdx.x] = shuffle_xor((signed char)value, 1);
  out[64 + threadIdx.x] = to_float(shuffle_xor(to_half(value), 2));
  out[128 + threadIdx.x] = shuffle_xor(float(value), 7);
  out[192 + threadIdx.x] = shuffle_xor(value, 16);
}
"""

ROUND = """
extern "C" __global__ void round_all(unsigned* out, const unsigned* in) {
  out[threadIdx.x] = round_to_tf32(in[threadIdx.x]);
}
"""

FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "fabs")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "atanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint")},
}
MATHS = (
    'extern "C" __global__ void maths(double* out, const double* in) {\n'
    "  double x = in[threadIdx.x];\n"
    + "".join(
        f"  out[{32 * row} + threadIdx.x] = {name}(x) + {name}f(float(x));\n"
        for row, name in enumerate(FUNCTIONS)
    )
    + "}\n"
)

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def test_a_tensor_core_tile_matches_numpy(driver):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 80)).astype(np.float16) for rows in (16, 8))
    out = np.full((16, 8), np.nan, np.float32)
    result = run(driver, "tile", TILE, out, a, b, shared_bytes=2 * 24 * 16 * 2, scalars=[80])
    np.testing.assert_allclose(result, a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-4)


@pytest.mark.parametrize(
    ("a_type", "b_type", "packets"),
    [("int8", "int8", 1), ("int8", "uint8", 2), ("uint8", "int8", 2), ("uint8", "uint8", 1)],
)
def test_products_of_bytes_are_exact_and_their_sums_wrap(driver, a_type, b_type, packets):
    random = np.random.default_rng(0)
    a, b = (
        random.integers(0, 256, (rows, 16 * packets)).astype(dtype)
        for rows, dtype in ((16, a_type), (8, b_type))
    )
    start = random.choice([-(2**31), 2**31 - 1], (16, 8)).astype(np.int32)
    types = f"using Input = {type_name(a.dtype)};\nusing Filter = {type_name(b.dtype)};\n"
    source = f"{types}constexpr int PACKETS = {packets};{BYTES}"
    expected = start + a.astype(np.int32) @ b.astype(np.int32).T
    np.testing.assert_array_equal(run(driver, "bytes", source, start, a, b), expected)


def test_every_half_widens_exactly(driver):
    out = np.zeros(1 << 16, np.float32)
    result = run(driver, "widen", CONVERT, out, EVERY_HALF, blocks=out.size // 32)
    np.testing.assert_array_equal(result, EVERY_HALF.astype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_narrowing_to_half_rounds_once_to_nearest_even(driver, dtype):
    exact = np.append(EVERY_HALF[:0x7C00].astype(dtype), np.array(65536, dtype))
    ties = (exact[:-1] + exact[1:]) / 2
    extremes = np.resize(np.array([65536, 1e30, np.inf, np.nan], dtype), 32)
    cases = [exact[:-1], ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), extremes]
    values = np.concatenate([*cases, *(-case for case in cases)])
    out = np.zeros(values.size, np.float16)
    result = run(driver, f"narrow_{dtype}", CONVERT, out, values, blocks=out.size // 32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result, values.astype(np.float16))
    numbers = ~np.isnan(values)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(values[numbers]))


def test_tf32_is_the_nearest_and_from_sm_90_a_tie_goes_to_even(driver):
    if driver.card.architecture < 80:
        pytest.skip("this card has no tf32")
    one = 0x3F80_0000
    bits = np.resize(one + np.array([0xFFF, 0x1000, 0x1001, 0x3000], np.uint32), 32)
    result = run(driver, "round_all", ROUND, np.zeros_like(bits), bits)
    tie = 0 if driver.card.architecture >= 90 else 0x2000
    assert ((result[:4] & ~np.uint32(0x1FFF)) - one).tolist() == [0, tie, 0x2000, 0x4000]


def test_from_sm_90_rounding_to_tf32_is_one_instruction():
    require_disassembler()
    source = PTX + ROUND
    line = source[: source.index("out[threadIdx.x] = round")].count("\n") + 1
    code = inspect(source, 90).instructions
    assert len([x for x in code if x.lines[1:] == (line,)]) == 1


def test_shuffles_move_values_of_every_width(driver):
    values = np.random.default_rng(0).uniform(-100, 100, 64)
    result = run(driver, "shuffle", SHUFFLE, np.zeros((4, 64)), values, threads=64)
    masks = {np.int8: 1, np.float16: 2, np.float32: 7, np.float64: 16}
    expected = [values.astype(dtype)[np.arange(64) ^ mask] for dtype, mask in masks.items()]
    np.testing.assert_array_equal(result, expected)


def test_maths_functions_exist_in_float_and_double(driver):
    values = np.linspace(0.1, 0.9, 32)
    result = run(driver, "maths", MATHS, np.zeros((len(FUNCTIONS), 32)), values)
    expected = [2 * function(values) for function in FUNCTIONS.values()]
    np.testing.assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
def test_every_wrapper_compiles_for_real_gpus_into_registers(architecture):
    cubin, log = compile_cubin(PTX + TILE + CONVERT + SHUFFLE, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    assert log.count(" 0 bytes stack frame, 0 bytes spill stores") == 5
