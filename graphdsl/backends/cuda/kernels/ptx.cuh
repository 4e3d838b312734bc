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

__device__ __forceinline__ unsigned char* shared_memory() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

// Starts a copy of 16 aligned bytes. The destination is undefined until this thread has committed
// the copy and waited for it, and other threads need a barrier after that.
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared))),
                 "l"(__cvta_generic_to_global(global))
               : "memory");
#else
  // Unlike an assignment through a vector type, this may alias whatever the tile holds.
  memcpy(__builtin_assume_aligned(shared, 16), __builtin_assume_aligned(global, 16), 16);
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

// The warp adds A (16x16 halves) times B (16x8 halves) to C (16x8 floats). In lane 4g + t, each
// register of A and B holds two neighbours along k:
//   a[i]  m = g + 8 (i % 2)   k = 2t + 8 (i / 2)
//   b[i]  n = g               k = 2t + 8 i
//   c[i]  m = g + 8 (i / 2)   n = 2t + i % 2
__device__ __forceinline__ void multiply_add(float (&c)[4], const unsigned (&a)[4],
                                             const unsigned (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * step]), "r"(a[2 * step + 1]), "r"(b[step]));
  }
#endif
}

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
