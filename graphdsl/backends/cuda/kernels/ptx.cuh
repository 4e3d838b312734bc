// The only inline PTX in the project. Every kernel's text begins with this file. It includes
// nothing, so NVRTC needs no headers; the simulator defines the same names in its prelude.h.
#ifndef GRAPHDSL_SIMULATOR

template <class To, class From>
__device__ __forceinline__ To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs types of one size");
  To result;
  memcpy(&result, &value, sizeof(To));
  return result;
}

// A storage format only: arithmetic happens in float.
struct Half {
  unsigned short bits;
};

__device__ __forceinline__ float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

__device__ __forceinline__ Half to_half(float value) {
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

// Going through float would round twice.
__device__ __forceinline__ Half to_half(double value) {
  Half result;
  asm("cvt.rn.f16.f64 %0, %1;" : "=h"(result.bits) : "d"(value));
  return result;
}

// From sm_80, a maximum or a minimum that carries NaN is one instruction. These overloads are chosen
// before the templates in common.cuh.
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

__device__ __forceinline__ unsigned char* shared_memory() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

// The same value, with its origin hidden from the optimiser. That then keeps it in a register, where
// it would otherwise work it out again, in pieces, inside each sum that uses it.
template <class T>
__device__ __forceinline__ T opaque(T value) {
  if constexpr (sizeof(T) == 8) asm("" : "+l"(value));
  else asm("" : "+r"(value));
  return value;
}

// Starts a copy of 16 aligned bytes. The destination is undefined until this thread has committed
// the copy and waited for it, and other threads need a barrier after that. Without `reads` it gets
// zeros, and `global` may lie outside any allocation.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool reads = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))),
                 "l"(__cvta_generic_to_global(global)), "r"(reads ? 16 : 0)
               : "memory");
#else
  // In C++, a vector type may not alias what the tile holds, and memcpy moves single bytes.
  uint4 words = {};
  if (reads) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(__cvta_generic_to_global(global))
                 : "memory");
  }
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w)
               : "memory");
#endif
}

// Closes a group, possibly empty, of this thread's copies.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's committed groups except the newest PENDING.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

// The warp loads four 8x8 matrices of halves. Lane 8j + r points at row r of matrix j (16 aligned
// bytes), and lane 4r + t receives columns 2t and 2t + 1 of that row in fragment[j].
__device__ __forceinline__ void load_matrices(unsigned (&fragment)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(unsigned(__cvta_generic_to_shared(shared_row)))
               : "memory");
}

// The same for two matrices. The rows of lanes 16 to 31 go unused, but sm_75 needs them valid.
__device__ __forceinline__ void load_matrices(unsigned (&fragment)[2], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(fragment[0]), "=r"(fragment[1])
               : "r"(unsigned(__cvta_generic_to_shared(shared_row)))
               : "memory");
}

__device__ __forceinline__ void load_matrices(unsigned (&fragment)[1], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
               : "=r"(fragment[0])
               : "r"(unsigned(__cvta_generic_to_shared(shared_row)))
               : "memory");
}

// The same for four matrices, each transposed: lane 4c + t receives rows 2t and 2t + 1 of column c.
__device__ __forceinline__ void load_transposed_matrices(unsigned (&fragment)[4], const void* shared_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(unsigned(__cvta_generic_to_shared(shared_row)))
               : "memory");
}

// The nearest float with 10 bits of fraction, from sm_80. From sm_90 that is one instruction, and a
// tie goes to the even neighbour. Before, it takes several, and a tie goes away from zero.
__device__ __forceinline__ unsigned round_to_tf32(unsigned bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

#define MMA(shape, type, a_and_b, ...)                                                       \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "               \
      "{%0, %1, %2, %3}, " a_and_b ", {%0, %1, %2, %3};"                                     \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                       \
      : __VA_ARGS__)
#define SHALLOW(shape, type) MMA(shape, type, "{%4, %5}, {%6}", "r"(a[0]), "r"(a[1]), "r"(b[0]))
#define DEEP(shape, type)                                                                    \
  MMA(shape, type, "{%4, %5, %6, %7}, {%8, %9}", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
      "r"(b[0]), "r"(b[1]))

// The warp adds A (16 x K) times B (K x 8) to C (16 x 8 floats), where K is one or two PACKETS of 16
// bytes: Half, or from sm_80 float, of which only tf32's bits count. In lane 4g + t, a register of A or
// B holds word t of a packet:
//   a[i]  m = g + 8 (i % 2)   packet i / 2
//   b[i]  n = g               packet i
//   c[i]  m = g + 8 (i / 2)   n = 2t + i % 2
template <class A, int PACKETS, class B = A>
__device__ __forceinline__ void multiply_add(float (&c)[4], const unsigned* a, const unsigned* b) {
  if constexpr (sizeof(A) == 4) {
    if constexpr (PACKETS == 1) SHALLOW("m16n8k4", "tf32");
    else DEEP("m16n8k8", "tf32");
  } else if constexpr (PACKETS == 2 && __CUDA_ARCH__ >= 800) {
    DEEP("m16n8k16", "f16");
  } else {
#pragma unroll
    for (int packet = 0; packet < PACKETS; ++packet, a += 2, ++b) SHALLOW("m16n8k8", "f16");
  }
}

#undef MMA
#undef SHALLOW
#undef DEEP

// PTX spells each operand's signedness in the instruction's name.
#define BYTE_MMA_AS(shape, types, registers, ...) \
  asm volatile("mma.sync.aligned." shape ".row.col.s32." types ".s32 " registers ";" : __VA_ARGS__)
#define BYTE_MMA(shape, ...)                                                      \
  if constexpr (A(-1) < 1 && B(-1) < 1) BYTE_MMA_AS(shape, "s8.s8", __VA_ARGS__); \
  else if constexpr (A(-1) < 1) BYTE_MMA_AS(shape, "s8.u8", __VA_ARGS__);         \
  else if constexpr (B(-1) < 1) BYTE_MMA_AS(shape, "u8.s8", __VA_ARGS__);         \
  else BYTE_MMA_AS(shape, "u8.u8", __VA_ARGS__)

// The same for bytes of the types A and B, either of which may be signed, in the same fragments.
// The sums are exact modulo 2^32: without `.satfinite` they wrap, so their order does not matter.
template <class A, int PACKETS, class B = A>
__device__ __forceinline__ void multiply_add(unsigned (&c)[4], const unsigned* a, const unsigned* b) {
  if constexpr (__CUDA_ARCH__ < 800) {
    // An instruction takes one packet of eight rows, which is one register of A.
#pragma unroll
    for (int i = 0; i < 2 * PACKETS; ++i) {
      BYTE_MMA("m8n8k16", "{%0, %1}, {%2}, {%3}, {%0, %1}",
               "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]));
    }
  } else if constexpr (PACKETS == 1) {
    BYTE_MMA("m16n8k16", "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3}",
             "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0]));
  } else {
    BYTE_MMA("m16n8k32", "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}",
             "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
             : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

#undef BYTE_MMA_AS
#undef BYTE_MMA

// The value held by lane `this lane ^ mask`. All 32 lanes must take part.
template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int mask) {
  static_assert(sizeof(T) <= 8, "shuffle_xor moves at most 8 bytes");
  constexpr int WORDS = (sizeof(T) + 3) / 4;
  unsigned words[WORDS] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < WORDS; ++i) words[i] = __shfl_xor_sync(0xffffffffu, words[i], mask);
  memcpy(&value, words, sizeof(T));
  return value;
}

#endif  // GRAPHDSL_SIMULATOR
