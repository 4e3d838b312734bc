// PTX's instructions on registers, as the PTX ISA defines them. The host's floating-point unit
// does the rounding and the flushing, and computes the approximate functions exactly.
#pragma once

#include <cmath>
#include <limits>

#include "statement.h"

#define OF_ONE(name, formula) \
  if (op == name) return lanewise<T, T>(line, [](T a) { return formula; })
#define OF_TWO(name, formula) \
  if (op == name) return lanewise<T, T, T>(line, [](T a, T b) { return formula; })
#define OF_THREE(name, formula) \
  if (op == name) return lanewise<T, T, T, T>(line, [](T a, T b, T c) { return formula; })
#define COMPARISON(name, formula) \
  if (op == name) return lanewise<bool, T, T>(line, [](T a, T b) { return formula; })

inline unsigned take_mxcsr(Statement& line) {
  constexpr unsigned MASKED = 0x1f80, DOWN = 0x2000, UP = 0x4000, FLUSH = 0x8040;
  std::string mode = line.take_any({"rn", "rz", "rm", "rp", "approx", "full"});
  unsigned rounding = mode == "rm" ? DOWN : mode == "rp" ? UP : mode == "rz" ? DOWN | UP : 0;
  return MASKED | rounding | (line.take("ftz") ? FLUSH : 0);
}

// A denormal compares equal to zero exactly when the instruction flushes it.
template <class T>
T flushed(T a) { return a == 0 ? std::copysign(T(0), a) : a; }

template <class T>
T least(T a, T b) { return b != b || a < b || (a == b && std::signbit(a)) ? a : b; }

template <class T>
Action float_instruction(Statement& line) {
  const std::string& op = line.opcode;
  OF_TWO("add", a + b);
  OF_TWO("sub", a - b);
  OF_TWO("mul", a * b);
  OF_TWO("div", a / b);
  OF_THREE("fma", std::fma(a, b, c));
  if (line.take("NaN")) {
    OF_TWO("min", a != a || b != b ? NAN : flushed(least(a, b)));
    OF_TWO("max", a != a || b != b ? NAN : flushed(-least(-a, -b)));
    line.refuse();
  }
  OF_TWO("min", flushed(least(a, b)));
  OF_TWO("max", flushed(-least(-a, -b)));
  OF_TWO("copysign", std::copysign(b, a));
  OF_ONE("abs", std::fabs(flushed(a)));
  OF_ONE("neg", -flushed(a));
  OF_ONE("rcp", 1 / a);
  OF_ONE("sqrt", std::sqrt(a));
  OF_ONE("rsqrt", 1 / std::sqrt(a));
  OF_ONE("ex2", std::exp2(a));
  OF_ONE("lg2", std::log2(flushed(a)));
  line.refuse();
}

template <class T>
Action comparison(Statement& line) {
  std::string op = line.take_any({"eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu", "leu",
                                  "gtu", "geu", "num", "nan"});
  COMPARISON("eq", a == b);
  COMPARISON("ne", a < b || a > b);
  COMPARISON("lt", a < b);
  COMPARISON("le", a <= b);
  COMPARISON("gt", a > b);
  COMPARISON("ge", a >= b);
  if constexpr (std::is_floating_point_v<T>) {
    COMPARISON("equ", !(a < b || a > b));
    COMPARISON("neu", a != b);
    COMPARISON("ltu", !(a >= b));
    COMPARISON("leu", !(a > b));
    COMPARISON("gtu", !(a <= b));
    COMPARISON("geu", !(a < b));
    COMPARISON("num", a == a && b == b);
    COMPARISON("nan", a != a || b != b);
  }
  line.refuse();
}

template <class T>
T high_half(T a, T b) {
  using Product = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  return Product(a) * b >> 8 * sizeof(T);
}

// add, sub and mad, where they read the carry flag (addc) or write it (.cc).
template <class T>
Action carrying(Statement& line, bool writes) {
  bool reads = line.opcode.size() == 4, is_high = line.take_any({"lo", "hi"}) == "hi";
  char op = line.opcode[0];
  int to = line.reg(0), a = line.reg(1), b = line.reg(2), last = line.reg(op == 'm' ? 3 : 2);
  return [=](Warp& warp) {
    using Bits = std::make_unsigned_t<T>;
    FOR_LANES(lane, warp.active) {
      T x = warp.get<T>(a, lane), y = warp.get<T>(b, lane);
      __int128 first = Bits(op != 'm' ? x : is_high ? high_half(x, y) : x * y);
      __int128 second = __int128(warp.get<Bits>(last, lane)) + (reads && warp.get<bool>(CARRY, lane));
      __int128 result = op == 's' ? first - second : first + second;
      warp.set(to, lane, Bits(result));
      if (writes) warp.set(CARRY, lane, result != Bits(result));
    }
  };
}

inline uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t choices) {
  uint32_t result = 0;
  for (int place = 0; place < 4; ++place, choices >>= 4) {
    int8_t byte = (uint64_t(b) << 32 | a) >> 8 * (choices & 7);
    result |= uint32_t(uint8_t(choices & 8 ? byte >> 7 : byte)) << 8 * place;
  }
  return result;
}

// Each `bits`-wide part of `a` times the next byte of `b`, all signed if T is.
template <class T>
uint32_t dot_product(T a, int bits, T b) {
  auto part = [](T word, int start, int width) {
    return T(uint32_t(word) << (32 - start - width)) >> (32 - width);
  };
  uint32_t sum = 0;
  for (int i = 0; i < 32 / bits; i++) sum += part(a, i * bits, bits) * part(b, i * 8, 8);
  return sum;
}

template <class T>
Action bit_instruction(Statement& line) {
  using Bits = std::make_unsigned_t<T>;
  using Count = uint32_t;
  static constexpr Count WIDTH = 8 * sizeof(T);
  static constexpr auto left = [](T a, Count n) { return T(n < WIDTH ? Bits(a) << n : 0); };
  static constexpr auto right = [](T a, Count n) {
    return T(n < WIDTH ? a >> n : a >> (WIDTH - 1) >> 1);
  };
  const std::string& op = line.opcode;
  OF_TWO("and", a & b);
  OF_TWO("or", a | b);
  OF_TWO("xor", a ^ b);
  OF_ONE("not", ~a);
  if (op == "shl") return lanewise<T, T, Count>(line, left);
  if (op == "shr") return lanewise<T, T, Count>(line, right);
  if (op == "clz") return lanewise<Count, Bits>(line, [](Bits a) { return std::countl_zero(a); });
  if (op == "popc") return lanewise<Count, Bits>(line, [](Bits a) { return std::popcount(a); });
  if (op == "bfe") {
    return lanewise<T, T, uint8_t, uint8_t>(line, [](T a, Count start, Count length) {
      Count spare = WIDTH - std::min(length, WIDTH);
      return right(left(right(a, start), spare), spare);
    });
  }
  if (op == "bfi") {
    return lanewise<T, T, T, uint8_t, uint8_t>(line, [](T a, T b, Count start, Count length) {
      T field = left(~left(~T(0), length), start);
      return (b & ~field) | (left(a, start) & field);
    });
  }
  if constexpr (std::is_same_v<T, uint32_t>) {
    OF_THREE("prmt", permute_bytes(a, b, c));
    if (op == "shf" && line.take("wrap")) {
      std::string op = line.take_any({"l", "r"});
      OF_THREE("l", (uint64_t(b) << 32 | a) << c % 32 >> 32);
      OF_THREE("r", (uint64_t(b) << 32 | a) >> c % 32);
    }
  }
  line.refuse();
}

template <class T>
Action integer_instruction(Statement& line) {
  if (bool writes = line.take("cc");
      writes || line.opcode == "addc" || line.opcode == "subc" || line.opcode == "madc") {
    return carrying<T>(line, writes);
  }
  std::string op = line.opcode + line.take_any({"lo", "hi", "wide"});
  OF_TWO("add", a + b);
  OF_TWO("sub", a - b);
  OF_TWO("mullo", a * b);
  OF_TWO("mulhi", high_half(a, b));
  OF_THREE("madlo", a * b + c);
  OF_THREE("madhi", high_half(a, b) + c);
  OF_TWO("div", b == 0 ? T(-1) : b == T(-1) && b < 1 ? T(-a) : a / b);
  OF_TWO("rem", b == 0 ? T(-1) : b == T(-1) && b < 1 ? T(0) : a % b);
  OF_TWO("min", std::min(a, b));
  OF_TWO("max", std::max(a, b));
  OF_ONE("abs", a < 0 ? -a : a);
  OF_ONE("neg", -a);
  if (op.starts_with("dp") && sizeof(T) == 4 && line.take(std::is_signed_v<T> ? "s32" : "u32")) {
    using Word = std::conditional_t<std::is_signed_v<T>, int32_t, uint32_t>;
    OF_THREE("dp2alo", dot_product<Word>(a, 16, b) + c);
    OF_THREE("dp4a", dot_product<Word>(a, 8, b) + c);
  }
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  if (op == "mulwide") return lanewise<Wide, T, T>(line, [](T a, T b) { return Wide(a) * b; });
  if (op == "madwide") {
    return lanewise<Wide, T, T, Wide>(line, [](T a, T b, Wide c) { return Wide(a) * b + c; });
  }
  return bit_instruction<T>(line);
}

inline Action predicate_instruction(Statement& line) {
  using T = bool;
  const std::string& op = line.opcode;
  OF_TWO("and", a & b);
  OF_TWO("or", a | b);
  OF_TWO("xor", a ^ b);
  OF_ONE("not", !a);
  OF_ONE("mov", a);
  line.refuse();
}

template <class From>
Action convert_integer(Statement& line, const std::string& to) {
  auto same = [](From a) { return a; };
  if (to == "f16") return lanewise<_Float16, From>(line, same);
  if (to[0] == 'f') return with_float(line, to, [&]<class T>(T) { return lanewise<T, From>(line, same); });
  // The result is extended to the width of its register.
  return with_integer<true>(line, to, [&]<class T>(T) {
    auto narrowed = [](From a) { return T(a); };
    return line.operands[0].is_wide ? lanewise<int64_t, From>(line, narrowed)
                                    : lanewise<T, From>(line, narrowed);
  });
}

template <class From>
Action convert_float(Statement& line, const std::string& to) {
  std::string mode = line.take_any({"rni", "rzi", "rmi", "rpi"});
  if (!mode.empty()) {
    auto whole = [mode = mode[1]](From x) {
      double a = x;
      return mode == 'n' ? rint(a) : mode == 'z' ? trunc(a) : mode == 'm' ? floor(a) : ceil(a);
    };
    if (to[0] == 'f') return lanewise<From, From>(line, whole);
    return with_integer<true>(line, to, [&]<class T>(T) {
      return lanewise<T, From>(line, [whole](From x) {
        using Limits = std::numeric_limits<T>;
        double a = whole(x);
        if (a != a) return sizeof(T) == 8 || sizeof(From) == 8 ? T(1ull << (8 * sizeof(T) - 1)) : T(0);
        return a <= double(Limits::min()) ? Limits::min() : a >= double(Limits::max()) ? Limits::max() : T(a);
      });
    });
  }
  if (to == "f32" && line.take("sat")) {
    return lanewise<float, From>(line, [](From a) { return a > 1 ? 1 : a > 0 ? float(a) : 0; });
  }
  if (to == "tf32") {
    return lanewise<uint32_t, float>(line, [ties_away = line.take("rna")](float a) {
      const uint32_t bits = std::bit_cast<uint32_t>(a);
      return a != a ? 0x7fffe000 : (bits + 0xfff + (ties_away || bits >> 13 & 1)) & ~0x1fffu;
    });
  }
  auto same = [](From a) { return a; };
  if (to == "f16") return lanewise<_Float16, From>(line, same);
  return with_float(line, to, [&]<class T>(T) { return lanewise<T, From>(line, same); });
}

// `mov.b64 {low, high}, whole`, or the reverse.
inline Action repack(Statement& line, int bytes) {
  bool splits = line.operands[0].registers.size() > 1;
  return [splits, bytes, parts = line.operands[!splits].registers, whole = line.reg(splits)](Warp& warp) {
    int bits = 8 * bytes / parts.size();
    FOR_LANES(lane, warp.active) {
      uint64_t value = splits ? warp.get<uint64_t>(whole, lane) : 0, mask = (1ull << bits) - 1;
      for (size_t i = 0; i < parts.size(); ++i) {
        if (splits) warp.set(parts[i], lane, uint32_t(value >> i * bits & mask));
        else value |= (warp.get<uint32_t>(parts[i], lane) & mask) << i * bits;
      }
      if (!splits) warp.set(whole, lane, value);
    }
  };
}

inline Action move_or_select(Statement& line, const std::string& type) {
  if (line.operands.at(0).registers.size() + line.operands.at(1).registers.size() > 2) {
    return repack(line, bytes_of(type));
  }
  auto decode = [&]<class T>(T) {
    if (line.opcode == "mov") return lanewise<T, T>(line, [](T a) { return a; });
    return lanewise<T, T, T, bool>(line, [](T a, T b, bool first) { return first ? a : b; });
  };
  return bytes_of(type) == 8 ? decode(uint64_t()) : decode(uint32_t());
}

inline Instruction decode_arithmetic(Statement& line) {
  const std::string &op = line.opcode, type = line.take_type();
  if (type.empty()) line.refuse();
  if (type == "pred") return {.action = predicate_instruction(line)};
  if (op == "mov" || op == "selp") return {.action = move_or_select(line, type)};
  unsigned mxcsr = type[0] == 'f' || op == "cvt" ? take_mxcsr(line) : 0;
  Action action;
  if (op == "cvt") {
    std::string from = line.take_type();
    auto of_integer = [&]<class T>(T) { return convert_integer<T>(line, type); };
    auto of_float = [&]<class T>(T) { return convert_float<T>(line, type); };
    if (from[0] != 'f' && type[0] != 'f') mxcsr = 0;
    action = from == "f16"    ? of_float(_Float16())
             : from[0] == 'f' ? with_float(line, from, of_float)
                              : with_integer<true>(line, from, of_integer);
  } else if (type[0] == 'f') {
    action = with_float(line, type, [&]<class T>(T) {
      return op == "setp" ? comparison<T>(line) : float_instruction<T>(line);
    });
  } else {
    action = with_integer(line, type, [&]<class T>(T) {
      return op == "setp" ? comparison<T>(line) : integer_instruction<T>(line);
    });
  }
  return {.action = action, .mxcsr = mxcsr};
}
