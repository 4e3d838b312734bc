// What the runtime library offers to kernels. It runs one launch at a time, so globals suffice.
#pragma once

#pragma GCC visibility push(default)
namespace simulator {

struct Coordinate {
  unsigned x;
};

extern Coordinate thread_index, block_index, block_size, grid_size;
extern unsigned char* shared_start;
extern float half_values[1 << 16];

unsigned short round_to_half(double value);

// `line` is the caller's line in the kernel text. Threads that meet must come from the same one.
void barrier(int line);
unsigned long long shuffle_xor(unsigned long long value, int mask, int line);
void load_matrices(unsigned* fragment, int count, bool transposes, const void* row, int line);
void multiply_add(float* c, const unsigned* a, const unsigned* b, bool half, int packets, int line);
void multiply_add_bytes(unsigned* c, const unsigned* a, const unsigned* b, bool is_a_signed, bool is_b_signed,
                        int packets, int line);

void copy_async(void* shared, const void* global, bool reads, int line);
void commit_copies();
void wait_for_copies(int pending);

// Mirrored by _ACCESSES in counting.py.
enum Access { LOAD, STORE, COPY, MATRIX_ROW };

// Reports 16 bytes that the runtime moves for a kernel, which its instrumentation cannot see.
void count_access(Access access, const void* address);

}  // namespace simulator
#pragma GCC visibility pop
