// Included ahead of every kernel: CUDA's built-in names, and those of kernels/ptx.cuh, for a host
// compiler. It includes no standard header, as parsing one takes longer than compiling a kernel.
#include "interface.h"

#define GRAPHDSL_SIMULATOR

#define __global__ __attribute__((noinline))
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// To a host compiler this would promise that a barrier leaves the memory unchanged.
#define __restrict__

#define threadIdx (static_cast<const simulator::Coordinate&>(simulator::thread_index))
#define blockIdx (static_cast<const simulator::Coordinate&>(simulator::block_index))
#define blockDim (static_cast<const simulator::Coordinate&>(simulator::block_size))
#define gridDim (static_cast<const simulator::Coordinate&>(simulator::grid_size))

inline void __syncthreads(int line = __builtin_LINE()) { simulator::barrier(line); }

#define UNARY(name) float name##f(float) noexcept; double name(double) noexcept;
#define BINARY(name) float name##f(float, float) noexcept; double name(double, double) noexcept;
#pragma GCC visibility push(default)
extern "C" {
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(erfc) UNARY(fabs)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(rint) UNARY(nearbyint)
BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(fmod) BINARY(remainder)
BINARY(copysign) BINARY(fmin) BINARY(fmax)
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
}
#pragma GCC visibility pop
#undef UNARY
#undef BINARY

inline float __fsub_rn(float a, float b) { return a - b; }
inline double __dsub_rn(double a, double b) { return a - b; }

template <class To, class From>
inline To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  To result;
  __builtin_memcpy(&result, &value, sizeof(To));
  return result;
}

struct Half {
  unsigned short bits;
};

inline float to_float(Half value) { return simulator::half_values[value.bits]; }
inline Half to_half(float value) { return {simulator::round_to_half(value)}; }
inline Half to_half(double value) { return {simulator::round_to_half(value)}; }

inline unsigned char* shared_memory() { return simulator::shared_start; }

template <class T>
inline T opaque(T value) { return value; }

#ifdef GRAPHDSL_COUNTING
#define GRAPHDSL_COUNT(condition, access, address) if (condition) simulator::count_access(simulator::access, address)
#else
#define GRAPHDSL_COUNT(condition, access, address)
#endif

inline void copy_async(void* shared, const void* global, bool reads = true, int line = __builtin_LINE()) {
  GRAPHDSL_COUNT(reads, COPY, global);
  GRAPHDSL_COUNT(true, COPY, shared);
  simulator::copy_async(shared, global, reads, line);
}

inline void commit_copies() { simulator::commit_copies(); }

template <int PENDING>
inline void wait_for_copies() {
  simulator::wait_for_copies(PENDING);
}

template <int COUNT>
inline void load_matrices(unsigned (&fragment)[COUNT], const void* shared_row,
                          int line = __builtin_LINE()) {
  static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4, "load_matrices loads one, two or four matrices");
  GRAPHDSL_COUNT(threadIdx.x % 32 < 8 * COUNT, MATRIX_ROW, shared_row);
  simulator::load_matrices(fragment, COUNT, false, shared_row, line);
}

inline void load_transposed_matrices(unsigned (&fragment)[4], const void* shared_row,
                                     int line = __builtin_LINE()) {
  GRAPHDSL_COUNT(true, MATRIX_ROW, shared_row);
  simulator::load_matrices(fragment, 4, true, shared_row, line);
}

inline unsigned round_to_tf32(unsigned bits) {
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return (is_nan ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
}

template <class A, int PACKETS, class B = A>
inline void multiply_add(float (&c)[4], const unsigned* a, const unsigned* b,
                         int line = __builtin_LINE()) {
  static_assert(PACKETS == 1 || PACKETS == 2, "multiply_add takes one or two packets");
  simulator::multiply_add(c, a, b, sizeof(A) == 2, PACKETS, line);
}

template <class A, int PACKETS, class B = A>
inline void multiply_add(unsigned (&c)[4], const unsigned* a, const unsigned* b,
                         int line = __builtin_LINE()) {
  static_assert(PACKETS == 1 || PACKETS == 2, "multiply_add takes one or two packets");
  static_assert(sizeof(A) == 1 && sizeof(B) == 1, "integer sums are of bytes");
  simulator::multiply_add_bytes(c, a, b, A(-1) < 0, B(-1) < 0, PACKETS, line);
}

template <class T>
inline T shuffle_xor(T value, int mask, int line = __builtin_LINE()) {
  static_assert(sizeof(T) <= 8, "shuffle_xor moves at most 8 bytes");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = simulator::shuffle_xor(bits, mask, line);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

namespace simulator {

template <class... Parameters>
constexpr int count_parameters(void (*)(Parameters...)) {
  static_assert(((sizeof(Parameters) == 8) && ...), "every kernel parameter must be 8 bytes wide");
  return sizeof...(Parameters);
}

template <class... Parameters>
inline void call(void (*kernel)(Parameters...), const long long* arguments) {
  // Braces evaluate their elements in order, which a function call does not.
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, bit_cast<Parameters>(*arguments++)...};
}

}  // namespace simulator

// Follows the kernel text, and gives every kernel one signature.
#define GRAPHDSL_EXPORT(kernel)                                                         \
  extern "C" __attribute__((visibility("default"))) const int graphdsl_parameters =     \
      simulator::count_parameters(kernel);                                              \
  extern "C" __attribute__((visibility("default"))) void graphdsl_thread(               \
      const long long* graphdsl_arguments) {                                            \
    simulator::call(kernel, graphdsl_arguments);                                        \
  }
