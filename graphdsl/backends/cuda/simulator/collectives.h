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
  } load;
  struct {
    float* c;
    const unsigned *a, *b;
  } product;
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
      own.fragment[matrix] = lanes[8 * matrix + lane / 4].load.row[lane % 4];
    }
  }
}

// The fragments' layout is described at multiply_add in kernels/ptx.cuh.
static void multiply_warp(const Operands* lanes) {
  typedef float Row __attribute__((vector_size(8 * sizeof(float))));
  float a[16][16], b[16][8];
  for (int lane = 0; lane < LANES; ++lane) {
    const auto& own = lanes[lane].product;
    int g = lane / 4, t = lane % 4;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      float* pair = &a[g + 8 * (i % 2)][2 * t + 8 * (i / 2)];
      pair[0] = half_values[own.a[i] & 0xffff];
      pair[1] = half_values[own.a[i] >> 16];
    }
    for (int i = 0; i < 2; ++i) {
      b[2 * t + 8 * i][g] = half_values[own.b[i] & 0xffff];
      b[2 * t + 8 * i + 1][g] = half_values[own.b[i] >> 16];
    }
  }
  // Lanes 4g to 4g + 3 hold rows g and g + 8 of the sums between them.
  for (int g = 0; g < 8; ++g) {
    Row upper = {}, lower = {}, row;
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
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

}  // namespace simulator
