// Loads a filter that is stored as 4-bit or 8-bit codes, and widens it on its way to shared memory.
//
// A word is the codes of eight steps of K for one channel. A thread takes a few neighbouring words of
// one channel, so that they share their scales. It loads them into registers a step ahead, and does not
// touch them until that step begins, so the loads overlap the products as asynchronous copies would.

template <class Stored>
INLINE float as_float(Stored value) { return value; }
INLINE float as_float(Half value) { return to_float(value); }
INLINE float as_float(BFloat value) { return from_bfloat(value); }

template <class Hooks, bool EXISTS = (Hooks::CODE_BITS > 0)>
struct QuantizedFilter {
  using T = Tiling<Hooks>;
  using Index = typename Hooks::Index;
  using Operand = typename Hooks::Operand;
  static_assert(Hooks::STAGES == 2 && Hooks::PARTS == 1, "the registers hold one step of one filter");
  static constexpr int BITS = Hooks::CODE_BITS, CHANNELS = Hooks::CHANNELS, RUN = Hooks::STAGED_RUN;
  using Word = Vector<unsigned, BITS / 4>;
  // A channel has WORDS in each tap of a step, and TEAM threads, each of which takes EACH of them.
  static constexpr int WORDS = Hooks::PACKETS * T::PACKET / 8, TEAM = Hooks::THREADS / CHANNELS;
  static constexpr int EACH = WORDS > TEAM ? WORDS / TEAM : 1, TAPS_AT_ONCE = TEAM * EACH / WORDS;
  static constexpr int ROUNDS = (Hooks::WINDOW_ROWS + TAPS_AT_ONCE - 1) / TAPS_AT_ONCE;
  static constexpr int IN_GROUP = Hooks::SCALE_GROUP / 8, GROUPS = (EACH + IN_GROUP - 1) / IN_GROUP;

  const Staging<Hooks>& staging;
  Word words[ROUNDS][EACH] = {};
  typename Hooks::Scale scales[ROUNDS][GROUPS] = {};
  typename Hooks::Zero zeros[ROUNDS][GROUPS] = {};

  INLINE explicit QuantizedFilter(const Staging<Hooks>& staging) : staging(staging) {}

  static INLINE int channel() { return T::thread() % CHANNELS; }
  static INLINE int first_word() { return T::thread() / CHANNELS * EACH % WORDS; }
  static INLINE int tap_row(int round) { return round * TAPS_AT_ONCE + T::thread() / CHANNELS * EACH / WORDS; }

  INLINE bool has_tap(int row, int column) const {
    return row < staging.taps[0].rows && staging.taps[0].has_column(column);
  }

  // The codes are [N blocks][taps][words][CHANNELS], and the rest have groups in place of words.
  INLINE void fetch(const Step<Hooks>& step, int column) {
    const Hooks& hooks = staging.hooks;
    if (step.depth_block >= hooks.depth_blocks()) return;
    const Index outer = staging.tile.outer, word = step.depth_block * WORDS + first_word();
    const Index all_words = hooks.depth_blocks() * WORDS, all_groups = (all_words + IN_GROUP - 1) / IN_GROUP;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      if (!has_tap(tap_row(round), column)) continue;
      const Index row = staging.tile.channel_block * Hooks::WINDOW_ROWS + tap_row(round);
      const Index tap = row * Hooks::WINDOW_COLUMNS + column;
      const Index first = (tap * all_words + word) * CHANNELS + channel();
      const Index first_group = (tap * all_groups + word / IN_GROUP) * CHANNELS + channel();
      const Word* const codes = reinterpret_cast<const Word*>(hooks.filter(outer, 0)) + first;
#pragma unroll
      for (int i = 0; i < EACH; ++i) words[round][i] = codes[i * CHANNELS];
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
        scales[round][i] = (hooks.scales(outer) + first_group)[i * CHANNELS];
        if constexpr (Hooks::HAS_ZEROS) zeros[round][i] = (hooks.zeros(outer) + first_group)[i * CHANNELS];
      }
    }
  }

  // Code k of a word, less any known zero point. A conversion has a slow pipe of its own, so the code
  // is put in the fraction of 2^23 instead, and that is subtracted.
  static INLINE float centred(const Word& word, int k) {
    constexpr unsigned SIGN = typename Hooks::FilterOperand(-1) < 1 ? 128 : 0;
    const unsigned code = (word[k * BITS / 32] ^ SIGN * 0x01010101u) >> k * BITS % 32 & ((1u << BITS) - 1);
    return bit_cast<float>(0x4b000000u | code) - float((1 << 23) + int(SIGN) + Hooks::KNOWN_ZERO);
  }

  static INLINE Operand rounded(float value) {
    if constexpr (sizeof(Operand) == 2) return to_half(value);
    else if constexpr (RUN > 1) return bit_cast<float>(round_to_tf32(bit_cast<unsigned>(value)));
    else return value;
  }

  // Stores what was fetched for this step where the microkernel reads it: [taps][K / RUN][CHANNELS][RUN].
  INLINE void widen(const Step<Hooks>& step, int column) const {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      if (!has_tap(tap_row(round), column)) continue;
      Operand* const tap = reinterpret_cast<Operand*>(step.filter() + tap_row(round) * T::TAP_SIZE);
      Operand* const first = tap + first_word() * 8 * CHANNELS + channel() * RUN;
#pragma unroll
      for (int k = 0; k < 8 * EACH; k += RUN) {
        const int group = k / Hooks::SCALE_GROUP;
        Vector<Operand, RUN> run;
#pragma unroll
        for (int lane = 0; lane < RUN; ++lane) {
          float value = centred(words[round][k / 8], k % 8 + lane);
          if constexpr (Hooks::HAS_ZEROS) value -= as_float(zeros[round][group]);
          run[lane] = rounded(value * as_float(scales[round][group]));
        }
        store(first + k * CHANNELS, run);
      }
    }
  }
};

// Any other filter is copied as it is, by `Staging`.
template <class Hooks>
struct QuantizedFilter<Hooks, false> {
  INLINE explicit QuantizedFilter(const Staging<Hooks>&) {}
  INLINE void fetch(const Step<Hooks>&, int) {}
  INLINE void widen(const Step<Hooks>&, int) const {}
};
