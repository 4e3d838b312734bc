// Instructions that a warp executes together. Each runs once, after all its lanes have arrived.
#pragma once

#include <string.h>

#include "half.h"

namespace simulator {

constexpr int LANES = 32;

// What one lane brings to a collective. Results go straight into the lane's own variables.
union Operands {
  struct {
    unsigned long long value, *result;
    int mask;
  } shuffle;
  struct {
    unsigned* fragment;
    const unsigned* row;
    int count;
    bool transposes;
  } load;
  struct {
    float* c;
    const unsigned *a, *b;
    bool half;
    int packets;
  } product;
  struct {
    unsigned* c;
    const unsigned *a, *b;
    bool is_a_signed, is_b_signed;
    int packets;
  } byte_product;
};

static void shuffle_warp(const Operands* lanes) {
  for (int lane = 0; lane < LANES; ++lane) {
    const auto& own = lanes[lane].shuffle;
    *own.result = lanes[(lane ^ own.mask) & (LANES - 1)].shuffle.value;
  }
}

static void load_warp(const Operands* lanes) {
  for (int lane = 0; lane < LANES; ++lane) {
    const auto& own = lanes[lane].load;
    for (int matrix = 0; matrix < own.count; ++matrix) {
      const Operands* const rows = lanes + 8 * matrix;
      const auto half = [&](int row) { return rows[row].load.row[lane / 8] >> lane / 4 % 2 * 16 & 0xffff; };
      own.fragment[matrix] = own.transposes ? half(lane % 4 * 2) | half(lane % 4 * 2 + 1) << 16
                                            : rows[lane / 4].load.row[lane % 4];
    }
  }
}

// Of a float, the tensor cores see only tf32's bits.
template <bool HALF>
static float operand(unsigned word, int part) {
  if (HALF) return half_values[word >> 16 * part & 0xffff];
  float value;
  word &= ~0x1fffu;
  memcpy(&value, &word, sizeof value);
  return value;
}

// The fragments' layout is described at multiply_add in kernels/ptx.cuh.
template <bool HALF, int PACKETS>
static void multiply_fragments(const Operands* lanes) {
  typedef float Row __attribute__((vector_size(8 * sizeof(float))));
  constexpr int PARTS = HALF ? 2 : 1, K = 4 * PARTS * PACKETS;
  float a[16][K], b[K][8];
  for (int lane = 0; lane < LANES; ++lane) {
    const auto& own = lanes[lane].product;
    int g = lane / 4, t = lane % 4;
#pragma GCC unroll 4
    for (int i = 0; i < PACKETS * PARTS; ++i) {
      const int packet = i / PARTS, part = i % PARTS, k = (4 * packet + t) * PARTS + part;
      a[g][k] = operand<HALF>(own.a[2 * packet], part);
      a[g + 8][k] = operand<HALF>(own.a[2 * packet + 1], part);
      b[k][g] = operand<HALF>(own.b[packet], part);
    }
  }
  // Lanes 4g to 4g + 3 hold rows g and g + 8 of the sums between them.
  for (int g = 0; g < 8; ++g) {
    Row upper = {}, lower = {}, row;
#pragma GCC unroll 16
    for (int k = 0; k < K; ++k) {
      memcpy(&row, b[k], sizeof row);
      upper += a[g][k] * row;
      lower += a[g + 8][k] * row;
    }
#pragma GCC unroll 4
    for (int t = 0; t < 4; ++t) {
      float* c = lanes[4 * g + t].product.c;
      c[0] += upper[2 * t];
      c[1] += upper[2 * t + 1];
      c[2] += lower[2 * t];
      c[3] += lower[2 * t + 1];
    }
  }
}

static void multiply_warp(const Operands* lanes) {
  const bool is_deep = lanes->product.packets == 2;
  if (lanes->product.half) (is_deep ? multiply_fragments<true, 2> : multiply_fragments<true, 1>)(lanes);
  else (is_deep ? multiply_fragments<false, 2> : multiply_fragments<false, 1>)(lanes);
}

static void multiply_bytes_warp(const Operands* lanes) {
  const auto byte = [](unsigned word, int part, bool is_signed) -> short {
    const unsigned char bits = word >> 8 * part;
    return is_signed ? static_cast<signed char>(bits) : bits;
  };
  short a[16][32] = {}, b[8][32] = {};
  for (int lane = 0; lane < LANES; ++lane) {
    const auto& own = lanes[lane].byte_product;
    for (int i = 0; i < 4 * own.packets; ++i) {
      const int g = lane / 4, packet = i / 4, part = i % 4, k = 16 * packet + lane % 4 * 4 + part;
      a[g][k] = byte(own.a[2 * packet], part, own.is_a_signed);
      a[g + 8][k] = byte(own.a[2 * packet + 1], part, own.is_a_signed);
      b[g][k] = byte(own.b[packet], part, own.is_b_signed);
    }
  }
  for (int lane = 0; lane < LANES; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
      lanes[lane].byte_product.c[i] += sum;
    }
  }
}

}  // namespace simulator
