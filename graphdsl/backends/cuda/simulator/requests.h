// What one memory instruction of a warp costs, by the hardware's rules.
#pragma once

#include <stdint.h>

#include <algorithm>
#include <map>

#include "collectives.h"
#include "interface.h"

namespace simulator {

constexpr int BANKS = 32, BANK_BYTES = 4, SECTOR_BYTES = 32;

struct Request {
  Access access;
  unsigned bytes;  // For each lane: 16 at most.
  uint32_t active = 0;
  uint64_t addresses[LANES];

  bool is_active(int lane) const { return active >> lane & 1; }
};

// Mirrored by Traffic in counting.py.
struct Traffic {
  long long requests, wavefronts, conflicts, sectors, used_bytes, new_sectors, new_bytes;
};

// For each sector, a bit for each of its bytes that has been asked for.
using Sectors = std::map<uint64_t, uint32_t>;

static bool reads_in_pairs(const Request& request, int distance) {
  for (int lane = 0; lane < LANES; ++lane) {
    const int other = lane ^ distance;
    if (!request.is_active(lane) || !request.is_active(other)) continue;
    if (request.addresses[lane] != request.addresses[other]) return false;
  }
  return true;
}

// A phase is the neighbouring lanes that could fill the banks once. It is twice as wide for a plain
// load in which every lane shares its address with the next, or every lane with the next but one.
static int phase_lanes(const Request& request) {
  if (request.bytes <= BANK_BYTES) return LANES;
  const bool is_paired = reads_in_pairs(request, 1) || reads_in_pairs(request, 2);
  return BANKS * BANK_BYTES / request.bytes * (request.access == LOAD && is_paired ? 2 : 1);
}

// A phase takes as many wavefronts as its busiest bank has different words.
static void count_shared(const Request& request, Traffic& traffic) {
  const int lanes = phase_lanes(request);
  for (int first = 0; first < LANES; first += lanes) {
    uint64_t words[BANKS][LANES];
    int depths[BANKS] = {};
    for (int lane = first; lane < first + lanes; ++lane) {
      if (!request.is_active(lane)) continue;
      for (unsigned byte = 0; byte < request.bytes; byte += BANK_BYTES) {
        const uint64_t word = (request.addresses[lane] + byte) / BANK_BYTES;
        uint64_t* const seen = words[word % BANKS];
        int& depth = depths[word % BANKS];
        if (!std::count(seen, seen + depth, word)) seen[depth++] = word;
      }
    }
    const int wavefronts = *std::max_element(depths, depths + BANKS);
    traffic.wavefronts += wavefronts;
    traffic.conflicts += std::max(wavefronts - 1, 0);
  }
}

// Only plain loads are served from `cached`: copies bypass the L1 cache, and stores write through it.
static void count_global(const Request& request, Sectors& cached, Traffic& traffic) {
  Sectors sectors;
  for (int lane = 0; lane < LANES; ++lane) {
    if (!request.is_active(lane)) continue;
    const uint64_t address = request.addresses[lane];
    sectors[address / SECTOR_BYTES] |= ((1u << request.bytes) - 1) << address % SECTOR_BYTES;
  }
  for (auto [sector, bytes] : sectors) {
    uint32_t uncached = 0, &known = request.access == LOAD ? cached[sector] : uncached;
    traffic.sectors += 1;
    traffic.used_bytes += __builtin_popcount(bytes);
    traffic.new_sectors += !known;
    traffic.new_bytes += __builtin_popcount(bytes & ~known);
    known |= bytes;
  }
}

}  // namespace simulator
