// PTX's instructions that reach memory, or other lanes.
#pragma once

#include "statement.h"

inline Space take_space(Statement& line) {
  std::string name = line.take_any({"global", "const", "shared", "local", "param"});
  if (name.empty()) return GENERIC;
  return name == "shared" ? SHARED : name == "local" || name == "param" ? LOCAL : GLOBAL;
}

struct Address {
  Space space;
  int base;
  int64_t offset;

  Address(Space space, const Statement& line, int place)
      : space(space), base(line.reg(place)), offset(line.operands[place].offset) {}

  char* operator()(Warp& warp, int lane, int bytes) const {
    return warp.resolve(space, warp.get<uint64_t>(base, lane) + offset, bytes, lane);
  }
};

inline Action load_or_store(Statement& line) {
  bool loads = line.opcode == "ld";
  Address address(take_space(line), line, loads);
  line.take_any({"nc", "volatile"});
  line.take_any({"v2", "v4"});
  std::string type = line.take_type();
  if (type[0] == 'f') type[0] = 'b';
  Operand values = line.operands.at(!loads);
  return with_integer<true>(line, type, [&]<class T>(T) -> Action {
    return [=](Warp& warp) {
      int count = values.registers.size();
      T* places[LANES];
      FOR_LANES(lane, warp.active) places[lane] = (T*)address(warp, lane, count * sizeof(T));
      for (int i = 0; i < count; ++i) {
        int number = values.registers[i];
        if (!loads) FOR_LANES(lane, warp.active) places[lane][i] = warp.get<T>(number, lane);
        else if (!values.is_wide) FOR_LANES(lane, warp.active) warp.set(number, lane, places[lane][i]);
        else FOR_LANES(lane, warp.active) warp.set(number, lane, int64_t(places[lane][i]));
      }
    };
  });
}

inline Action convert_address(Statement& line) {
  line.expect({"u64"});
  bool is_from_generic = line.take("to");
  uint64_t window = take_space(line);
  return lanewise<uint64_t, uint64_t>(line, [=](uint64_t address) {
    return is_from_generic ? address - window : address + window;
  });
}

// The destination is poisoned at once, and filled only when the lane waits for the copy.
inline Action copy_async(Statement& line) {
  line.expect({"async"});
  if (line.take("commit_group")) {
    return [](Warp& warp) { FOR_LANES(lane, warp.active) ++warp.committed[lane]; };
  }
  if (line.take("wait_group")) {
    return [spared = line.reg(0)](Warp& warp) {
      FOR_LANES(lane, warp.active) {
        auto& copies = warp.copies[lane];
        int due = warp.committed[lane] - warp.get<int>(spared, lane);
        for (; !copies.empty() && copies[0].group < due; copies.erase(copies.begin())) {
          memcpy(copies[0].destination, copies[0].bytes, copies[0].size);
        }
      }
    };
  }
  line.expect({"shared", "global"});
  line.take_any({"ca", "cg"});
  Address to(SHARED, line, 0), from(GLOBAL, line, 1);
  return [=, written = line.reg(2), read = line.reg(line.operands.size() - 1)](Warp& warp) {
    FOR_LANES(lane, warp.active) {
      int size = warp.get<int>(written, lane);
      PendingCopy copy = {to(warp, lane, size), {}, size, warp.committed[lane]};
      if (int bytes = warp.get<int>(read, lane)) memcpy(copy.bytes, from(warp, lane, size), bytes);
      memset(copy.destination, 0xff, size);
      warp.copies[lane].push_back(copy);
    }
  };
}

inline Action shuffle(Statement& line) {
  line.expect({"sync", "bfly", "b32"});
  return [to = line.operands[0].registers, from = line.reg(1), mask = line.reg(2),
          bounds = line.reg(3)](Warp& warp) {
    uint32_t values[LANES];
    bool valid[LANES];
    for (int lane = 0; lane < LANES; ++lane) {
      int limits = warp.get<int>(bounds, lane), segment = limits >> 8 & 31;
      int other = lane ^ (warp.get<int>(mask, lane) & 31);
      valid[lane] = other <= ((lane & segment) | (limits & 31 & ~segment));
      values[lane] = warp.get<uint32_t>(from, valid[lane] ? other : lane);
    }
    warp.set_active(to[0], values);
    if (to.size() > 1) warp.set_active(to[1], valid);
  };
}

inline Action load_matrices(Statement& line) {
  line.expect({"sync", "aligned", "m8n8", "shared", "b16"});
  line.take_any({"x1", "x2", "x4"});
  return [to = line.operands[0].registers, row = Address(SHARED, line, 1),
          transposes = line.take("trans")](Warp& warp) {
    const char* rows[LANES];
    for (size_t lane = 0; lane < 8 * to.size(); ++lane) rows[lane] = row(warp, lane, 16);
    for (size_t i = 0; i < 8 * to.size(); ++i) {
      char* const matrix = reinterpret_cast<char*>(warp.registers[to[i / 8]].low);
      if (!transposes) memcpy(matrix + i % 8 * 16, rows[i], 16);
      else for (int column = 0; column < 8; ++column) memcpy(matrix + column * 16 + i % 8 * 2, rows[i] + 2 * column, 2);
    }
  };
}

// D = A B + C for a 16 x K matrix A and a K x 8 matrix B, in the fragments of the PTX ISA.
template <bool IS_HALF, int K>
Action multiply_matrices(Statement& line) {
  static constexpr int PACKED = IS_HALF ? 2 : 1;
  if (line.operands.at(3).registers.size() != 4) line.refuse();
  return [operands = line.operands](Warp& warp) {
    auto element = [&](int operand, int number, int lane, int part) -> float {
      uint32_t word = warp.get<uint32_t>(operands[operand].registers[number], lane);
      if (IS_HALF) return std::bit_cast<_Float16>(uint16_t(word >> 16 * part));
      return std::bit_cast<float>(word & ~0x1fffu);
    };
    float a[16][K];
    float __attribute__((vector_size(32))) b[K], d[16] = {};
    for (int k = 0; k < K; ++k) {
      int number = k / (4 * PACKED), thread = k / PACKED % 4, part = k % PACKED;
      for (int group = 0; group < 8; ++group) {
        a[group][k] = element(1, 2 * number, 4 * group + thread, part);
        a[group + 8][k] = element(1, 2 * number + 1, 4 * group + thread, part);
        b[k][group] = element(2, number, 4 * group + thread, part);
      }
    }
    for (int k = 0; k < K; ++k) {
      for (int row = 0; row < 16; ++row) d[row] += a[row][k] * b[k];
    }
    float sums[4][LANES];
    for (int i = 0; i < 4; ++i) {
      for (int lane = 0; lane < LANES; ++lane) {
        sums[i][lane] = d[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2] +
                        warp.get<float>(operands[3].registers[i], lane);
      }
    }
    for (int i = 0; i < 4; ++i) warp.set_active(operands[0].registers[i], sums[i]);
  };
}

// The same for bytes, where A has 8 or 16 rows and the sums wrap.
inline Action multiply_bytes(Statement& line, int rows, int depth) {
  const std::string a_type = line.take_any({"s8", "u8"}), b_type = line.take_any({"s8", "u8"});
  const int halves = rows / 8, counts[] = {2 * halves, halves * depth / 16, depth / 16, 2 * halves};
  if (b_type.empty()) line.refuse();
  for (int i = 0; i < 4; ++i) {
    if (int(line.operands.at(i).registers.size()) != counts[i]) line.refuse();
  }
  return [=, operands = line.operands, is_a_signed = a_type == "s8", is_b_signed = b_type == "s8"](Warp& warp) {
    auto element = [&](int operand, int number, int group, int k, bool is_signed) -> int16_t {
      uint8_t bits = warp.get<uint32_t>(operands[operand].registers[number], 4 * group + k % 16 / 4) >> k % 4 * 8;
      return is_signed ? int8_t(bits) : bits;
    };
    int16_t a[16][32] = {}, b[8][32] = {};
    for (int k = 0; k < depth; ++k) {
      for (int row = 0; row < rows; ++row) a[row][k] = element(1, k / 16 * halves + row / 8, row % 8, k, is_a_signed);
      for (int column = 0; column < 8; ++column) b[column][k] = element(2, k / 16, column, k, is_b_signed);
    }
    uint32_t sums[4][LANES];
    for (int i = 0; i < 2 * halves; ++i) {
      for (int lane = 0; lane < LANES; ++lane) {
        int sum = 0;
        for (int k = 0; k < 32; ++k) sum += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
        sums[i][lane] = warp.get<uint32_t>(operands[3].registers[i], lane) + sum;
      }
    }
    for (int i = 0; i < 2 * halves; ++i) warp.set_active(operands[0].registers[i], sums[i]);
  };
}

inline Action multiply_matrices(Statement& line) {
  line.expect({"sync", "aligned", "row", "col"});
  if (line.take("s32") && line.take("s32")) {
    if (line.take("m8n8k16")) return multiply_bytes(line, 8, 16);
    if (line.take("m16n8k16")) return multiply_bytes(line, 16, 16);
    if (line.take("m16n8k32")) return multiply_bytes(line, 16, 32);
  }
  line.expect({"f32", "f32"});
  if (line.take("f16") && line.take("f16")) {
    if (line.take("m16n8k8")) return multiply_matrices<true, 8>(line);
    if (line.take("m16n8k16")) return multiply_matrices<true, 16>(line);
  } else if (line.take("tf32") && line.take("tf32")) {
    if (line.take("m16n8k4")) return multiply_matrices<false, 4>(line);
    if (line.take("m16n8k8")) return multiply_matrices<false, 8>(line);
  }
  line.refuse();
}
