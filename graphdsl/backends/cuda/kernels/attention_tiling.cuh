// What the pieces of attention share: a block's work, and where its operands lie in shared memory.

// How a block's warps divide its work. Each scores DOWN fragments of 16 rows against KEYS keys at a
// time. Warps in different slices have the same rows and different keys.
template <int DOWN_, int KEYS_, int WARPS_DOWN_, int SLICES_>
struct Blocking {
  static constexpr int DOWN = DOWN_, KEYS = KEYS_, WARPS_DOWN = WARPS_DOWN_, SLICES = SLICES_;
  static constexpr int BLOCK_ROWS = 16 * DOWN * WARPS_DOWN, BLOCK_KEYS = KEYS * SLICES;

  // The remainder changes nothing, but tells the compiler the range.
  static INLINE unsigned thread() { return threadIdx.x % (32 * WARPS_DOWN * SLICES); }
  static INLINE int lane() { return thread() % 32; }
  static INLINE int slice() { return thread() / 32 / WARPS_DOWN; }
  static INLINE int first_row() { return thread() / 32 % WARPS_DOWN * 16 * DOWN; }
  static INLINE int first_key() { return slice() * KEYS; }

  // As in a fragment of `multiply_add`, a thread has every eighth row, which it shares with three
  // neighbours, and two of every eight keys.
  static constexpr int OWN_ROWS = 2 * DOWN, OWN_PAIRS = KEYS / 8;
  static INLINE int own_row(int r) { return first_row() + lane() / 4 + 8 * r; }
  static INLINE int own_pair(int pair) { return first_key() + lane() % 4 * 2 + 8 * pair; }
};

// A thread's share of a warp's matrix, which is DOWN by ACROSS fragments of 16 by 8.
template <int DOWN, int ACROSS>
struct Fragments {
  float words[DOWN][ACROSS][4];

  // The thread's element `i`, of two for each fragment, in its row `r`.
  INLINE float& at(int r, int i) { return words[r / 2][i / 2][r % 2 * 2 + i % 2]; }
  INLINE float at(int r, int i) const { return words[r / 2][i / 2][r % 2 * 2 + i % 2]; }
};

// The tile of rows, the part of the keys and the columns of the values that this block has.
template <class Hooks>
struct AttentionTile {
  using Index = typename Hooks::Index;
  Index outer, part, first_row, end_row, begin, end;
  int column_block;

  INLINE explicit AttentionTile(const Hooks& hooks) {
    // Each of these counts is a factor of the grid's size, so 32 bits hold it.
    const unsigned tiles = hooks.tiles(), parts = hooks.parts(), number = blockIdx.x / Hooks::COLUMN_BLOCKS;
    // Under a causal mask the last rows take longest, so they start first and the short ones fill the
    // gaps. That goes for a few heads at a time, whose keys then stay in the cache.
    const unsigned rest = number / parts, first = rest / tiles / Hooks::HEADS_AT_ONCE * Hooks::HEADS_AT_ONCE;
    const unsigned heads = Hooks::HEADS_AT_ONCE == 1 ? 1 : minimum<unsigned>(Hooks::HEADS_AT_ONCE, hooks.outers() - first);
    const unsigned place = rest - first * tiles;
    column_block = blockIdx.x % Hooks::COLUMN_BLOCKS;
    part = number % parts;
    outer = first + place % heads;
    first_row = Index(tiles - 1 - place / heads) * Hooks::TILE_ROWS;
    end_row = minimum<Index>(first_row + Hooks::TILE_ROWS, hooks.rows());
    begin = hooks.begin(outer, part, first_row);
    end = hooks.end(outer, part, end_row - 1);
  }
};

// LINES queries, keys or values in shared memory, from packet START on. `Role` says which.
//
// There is a plane for each packet of a line, padded so that neither eight neighbouring lines nor the
// packets that eight neighbouring threads copy share a bank. What lies past the last line, or past
// the end of one, is zero.
template <class Hooks, class Role, int LINES, int START>
struct Staged {
  using Index = typename Hooks::Index;
  using Packet = Vector<typename Hooks::Operand, 16 / sizeof(typename Hooks::Operand)>;
  static constexpr int PACKETS = Role::PACKETS, TOGETHER = PACKETS > 4 ? 8 : PACKETS;
  static constexpr int PITCH = LINES + 8 / TOGETHER, END = START + PACKETS * PITCH;
  // Neighbouring threads follow the operand in global memory.
  static constexpr int THREADS = Hooks::THREADS;
  static constexpr int LINES_AT_ONCE = !Role::ALONG_LINES ? THREADS / TOGETHER : LINES < THREADS ? LINES : THREADS;
  static constexpr int PACKETS_AT_ONCE = THREADS / LINES_AT_ONCE;
  static constexpr int ROUNDS_IN_LINE = (PACKETS + PACKETS_AT_ONCE - 1) / PACKETS_AT_ONCE;
  static constexpr int ROUNDS = (LINES + LINES_AT_ONCE - 1) / LINES_AT_ONCE * ROUNDS_IN_LINE;

  const Hooks& hooks;
  const Index outer;
  const int first_packet;

  static INLINE Packet* at(int line, int packet) {
    return reinterpret_cast<Packet*>(shared_memory()) + (START + packet * PITCH + line);
  }

  static INLINE unsigned thread() { return threadIdx.x % THREADS; }
  static INLINE int own_line() { return Role::ALONG_LINES ? thread() % LINES_AT_ONCE : thread() / PACKETS_AT_ONCE; }
  static INLINE int own_packet() { return Role::ALONG_LINES ? thread() / LINES_AT_ONCE : thread() % PACKETS_AT_ONCE; }

  // Calls `action(line, packet)` for each of this thread's packets.
  template <int UNROLLED, class Action>
  static INLINE void each_packet(Action action) {
#pragma unroll(UNROLLED)
    for (unsigned round = 0; round < ROUNDS; ++round) {
      const int line = own_line() + round / ROUNDS_IN_LINE * LINES_AT_ONCE;
      const int packet = own_packet() + round % ROUNDS_IN_LINE * PACKETS_AT_ONCE;
      const bool has_line = LINES % LINES_AT_ONCE == 0 || line < LINES;
      if (has_line && (PACKETS % PACKETS_AT_ONCE == 0 || packet < PACKETS)) action(line, packet);
    }
  }

  // The hardware would truncate to tf32, which shrinks every sum.
  static INLINE Packet rounded(Packet packet) {
    if constexpr (Hooks::IS_TF32) {
#pragma unroll
      for (int i = 0; i < 4; ++i) packet[i] = bit_cast<float>(round_to_tf32(bit_cast<unsigned>(packet[i])));
    }
    return packet;
  }

  // Stores what the hooks compute for each packet, given what was copied to its place.
  INLINE void compute(Index first, Index end) const {
    const int lines = minimum<Index>(end - first, LINES);
    each_packet<Role::IS_SHORT ? 4 : 1>([&](int line, int packet) {
      Packet value = Role::COPIES ? *at(line, packet) : Packet{};
      if constexpr (Role::COMPUTES) {
        if (line < lines) value = hooks.operand(outer, first + line, first_packet + packet, Role{}, value);
      }
      *at(line, packet) = rounded(value);
    });
  }

  template <bool IS_INTERIOR>
  INLINE void copy(Index first, Index end) const {
    // Where it can, a thread works out one address, and finds the others at constant distances.
    const auto* const own = opaque(hooks.source(outer, first + own_line(), first_packet + own_packet(), Role{}));
    each_packet<IS_INTERIOR && Role::IS_LINEAR ? ROUNDS : 1>([&](int line, int packet) {
      const Index from = first + line, deep = first_packet + packet;
      const bool reads = (IS_INTERIOR || from < end) && hooks.has_source(outer, from, deep, Role{});
      const auto* const source = Role::IS_LINEAR ? own + hooks.distance(line - own_line(), packet - own_packet(), Role{})
                                                 : hooks.source(outer, from, deep, Role{});
      copy_async(at(line, packet), source, reads);
    });
  }

  // Starts to bring in the lines from `first`, of which those from `end` on are not read.
  INLINE void fetch(Index first, Index end) const {
    if constexpr (!Role::COPIES) compute(first, end);
    else if (first + LINES <= end) copy<true>(first, end);
    else copy<false>(first, end);
    commit_copies();
  }

  // Completes this thread's share of a fetch. Other threads need a barrier before they read it.
  INLINE void complete(Index first, Index end) const {
    wait_for_copies<0>();
    if constexpr (Role::COPIES && (Role::COMPUTES || Hooks::IS_TF32)) compute(first, end);
  }
};

// The types that follow from one blocking of a kernel.
template <class Hooks, class Blocking>
struct AttentionTiling : Blocking {
  using Queries = Staged<Hooks, typename Hooks::Query, Blocking::BLOCK_ROWS, 0>;
  using Keys = Staged<Hooks, typename Hooks::Key, Blocking::BLOCK_KEYS, Queries::END>;
  using Values = Staged<Hooks, typename Hooks::Value, Blocking::BLOCK_KEYS, Keys::END>;
  using Scores = Fragments<Blocking::DOWN, Blocking::KEYS / 8>;
  using Sums = Fragments<Blocking::DOWN, Hooks::COLUMNS / 8>;
  static constexpr int COLUMNS = Hooks::COLUMNS;
};
