// Conversions to and from IEEE half precision, in software so that every host agrees.
#pragma once

#include <math.h>

#include "interface.h"

namespace simulator {

constexpr int HALF_SIGN = 0x8000, HALF_INFINITY = 0x7c00, HALF_NAN = 0x7fff;

float half_values[1 << 16];

__attribute__((constructor)) static void tabulate_halves() {
  for (int bits = 0; bits < HALF_SIGN; ++bits) {
    int exponent = bits >> 10, fraction = bits & 1023;
    float value = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    if (bits >= HALF_INFINITY) value = fraction ? NAN : INFINITY;
    half_values[bits] = value;
    half_values[bits | HALF_SIGN] = -value;
  }
}

unsigned short round_to_half(double value) {
  if (isnan(value)) return HALF_NAN;
  int sign = signbit(value) ? HALF_SIGN : 0;
  double magnitude = fabs(value);
  if (magnitude >= 0x1p16) return sign | HALF_INFINITY;
  // Subnormals are spaced like the smallest normal numbers.
  int exponent = magnitude < 0x1p-14 ? -14 : ilogb(magnitude);
  int steps = int(rint(magnitude * 0x1p25 / (1 << (exponent + 15))));
  // The leading one of `steps` carries into the exponent, as does rounding up, even to infinity.
  return sign | (((exponent + 14) << 10) + steps);
}

}  // namespace simulator
