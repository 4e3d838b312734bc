// Brings a contraction's operands into ring buffers in shared memory.
//
// Copies are dealt to threads so that each of a thread's addresses is a constant distance from its
// first. It works that one out before the main loop, and then only advances it.

// A step of the main loop: a block of K, and where in the ring buffers it and a column of taps lie.
template <class Hooks>
struct Step {
  using T = Tiling<Hooks>;
  using Packet = typename T::Packet;

  typename Hooks::Index depth_block = 0;
  int input_offset = 0, filter_offset = 0;

  template <int BUFFERS, int SIZE>
  static INLINE int next(int offset) {
    return BUFFERS == 1 ? 0 : BUFFERS == 2 ? SIZE - offset : offset == (BUFFERS - 1) * SIZE ? 0 : offset + SIZE;
  }

  INLINE void advance_from(int column) {
    filter_offset = next<Hooks::STAGES, T::FILTER_SIZE>(filter_offset);
    if (column + 1 < Hooks::WINDOW_COLUMNS) return;
    ++depth_block;
    input_offset = next<Hooks::INPUT_BUFFERS, T::INPUT_SIZE>(input_offset);
  }

  static INLINE Packet* packets() { return reinterpret_cast<Packet*>(shared_memory()); }
  INLINE Packet* input() const { return packets() + input_offset; }
  INLINE Packet* filter() const { return packets() + Hooks::INPUT_BUFFERS * T::INPUT_SIZE + filter_offset; }
};

// The largest power of two up to `columns`, or `least` if that is more.
constexpr __device__ int strip_width(int columns, int least) {
  return columns < 2 * least ? least : 2 * strip_width(columns / 2, least);
}

// A thread's share of an input that is copied, from column FIRST of the halo tile on.
//
// The halo tile is cut into strips whose widths are powers of two, such as 8 and 2 for 10 columns, or
// 16 for 15. The threads cover a strip in rounds, each of which moves them all by the same distance.
template <class Hooks, int FIRST = 0, bool EXISTS = Hooks::COPIES && (FIRST < Hooks::HALO_COLUMNS)>
struct Strip {
  using T = Tiling<Hooks>;
  using Index = typename Hooks::Index;
  static constexpr int COLUMNS = Hooks::HALO_COLUMNS - FIRST, WIDTH = strip_width(COLUMNS + COLUMNS / 6, Hooks::GROUP);
  static constexpr int PIXELS = Hooks::HALO_ROWS * WIDTH, AT_ONCE = Hooks::THREADS / Hooks::PACKETS;
  static constexpr int WHOLE_ROUNDS = PIXELS / AT_ONCE;

  const Hooks& hooks;
  const Tile<Hooks>& tile;
  Strip<Hooks, FIRST + WIDTH> rest;
  int first_place;
  const typename Hooks::Operand* first_source;

  static INLINE unsigned pixel() { return T::thread() / Hooks::PACKETS; }
  static INLINE int packet() { return T::thread() % Hooks::PACKETS; }
  static INLINE int column_in_halo() { return FIRST + pixel() % WIDTH; }
  INLINE Index row() const { return tile.first_row() * Hooks::STRIDE_DOWN + int(pixel() / WIDTH); }
  INLINE Index column() const { return tile.first_column() * Hooks::STRIDE_ACROSS + column_in_halo(); }

  INLINE Strip(const Hooks& hooks, const Tile<Hooks>& tile) : hooks(hooks), tile(tile), rest(hooks, tile) {
    const int in_plane = pixel() / WIDTH * Hooks::ROW_PITCH + T::column_offset(column_in_halo());
    first_place = opaque(packet() * Hooks::PLANE_PITCH + in_plane);
    first_source = opaque(hooks.source(tile.outer, row(), column(), packet()));
  }

  // The source that lies so many rows, columns and packets past this thread's first.
  INLINE const typename Hooks::Operand* source(int down, int across, Index deeper) const {
    if constexpr (!Hooks::IS_LINEAR_IN_DEPTH) {
      return hooks.source(tile.outer, row() + down, column() + across, packet() + deeper);
    } else if constexpr (!Hooks::IS_LINEAR_IN_PIXELS) {
      return opaque(hooks.source(tile.outer, row() + down, column() + across, packet())) + hooks.distance(0, 0, deeper);
    } else {
      return first_source + hooks.distance(down, across, 0) + hooks.distance(0, 0, deeper);
    }
  }

  // Calls `action(place, source, row, column, packet)` for the round that follows `passed` pixels.
  template <class Action>
  INLINE void visit(const Step<Hooks>& step, unsigned passed, Action action) const {
    const int down = passed / WIDTH, across = AT_ONCE < WIDTH ? passed % WIDTH : 0;
    const int shift = AT_ONCE % Hooks::STRIDE_ACROSS == 0
                          ? across / Hooks::STRIDE_ACROSS
                          : T::column_offset(column_in_halo() + across) - T::column_offset(column_in_halo());
    const Index deeper = step.depth_block * Hooks::PACKETS;
    if (WIDTH <= COLUMNS || column_in_halo() + across < Hooks::HALO_COLUMNS) {
      action(step.input() + first_place + (down * Hooks::ROW_PITCH + shift), source(down, across, deeper),
             row() + down, column() + across, packet() + deeper);
    }
  }

  template <int MOST_UNROLLED, class Action>
  INLINE void each_packet(const Step<Hooks>& step, Action action) const {
    if constexpr (WHOLE_ROUNDS > 0) {
#pragma unroll(WHOLE_ROUNDS <= MOST_UNROLLED ? WHOLE_ROUNDS : 2)
      for (int round = 0; round < WHOLE_ROUNDS; ++round) visit(step, round * AT_ONCE, action);
    }
    if (int(pixel()) < PIXELS % AT_ONCE) visit(step, WHOLE_ROUNDS * AT_ONCE, action);
    rest.template each_packet<MOST_UNROLLED>(step, action);
  }
};

template <class Hooks, int FIRST>
struct Strip<Hooks, FIRST, false> {
  INLINE Strip(const Hooks&, const Tile<Hooks>&) {}

  template <int MOST_UNROLLED, class Action>
  INLINE void each_packet(const Step<Hooks>&, Action) const {}
};

template <class Hooks>
struct Staging {
  using T = Tiling<Hooks>;
  using Index = typename Hooks::Index;
  using Packet = typename T::Packet;
  using Source = const typename Hooks::Operand*;
  static constexpr int THREADS = Hooks::THREADS, PACKETS = Hooks::PACKETS;
  static constexpr int TAP = T::TAP_SIZE, FILTER_ROW = Hooks::WINDOW_COLUMNS * TAP;
  static constexpr int ROUNDS_IN_TAP = TAP > THREADS ? TAP / THREADS : 1;
  static constexpr int TAPS_AT_ONCE = TAP < THREADS ? THREADS / TAP : 1;
  static constexpr int MIDDLE = ROUNDS_IN_TAP > 4 ? 128 : 0;

  const Hooks& hooks;
  const Tile<Hooks>& tile;
  const Vector<Taps, Hooks::PARTS> taps;
  // Whether no padding lies under the tile, so that the hooks need not test rows and columns.
  const bool is_interior;
  const Strip<Hooks> strips;
  int filter_place;
  const Packet* filter_source;

  INLINE Staging(const Hooks& hooks, const Tile<Hooks>& tile)
      : hooks(hooks), tile(tile), taps(hooks.taps(tile.outer)),
        is_interior(hooks.has_interior_input(tile.outer, tile.down, tile.across)), strips(hooks, tile) {
    // A warp takes an unbroken share of each tap, and points MIDDLE packets into it, since a copy
    // instruction reaches only 2 KB either way from the address in its registers.
    const unsigned thread = T::thread(), row = thread / TAP;
    const unsigned in_tap = (thread / 32 * ROUNDS_IN_TAP * 32 + thread % 32) % TAP;
    const Index first = tile.channel_block * hooks.depth_blocks() * Hooks::WINDOW_ROWS * FILTER_ROW;
    filter_place = opaque(int(row * TAP + in_tap));
    filter_source = opaque(filter_of(0) + (first + int(row * FILTER_ROW + in_tap) + MIDDLE));
  }

  INLINE const Packet* filter_of(int part) const {
    return reinterpret_cast<const Packet*>(hooks.filter(tile.outer, part));
  }

  // Copies one column of a part's taps.
  INLINE void fetch_filter(const Step<Hooks>& step, int part, int column) const {
    const Packet* const source = filter_source + step.depth_block * (Hooks::WINDOW_ROWS * FILTER_ROW) +
                                 (filter_of(part) - filter_of(0)) + column * TAP - MIDDLE;
    Packet* const place = step.filter() + filter_place + taps[part].rows_before * TAP;
#pragma unroll
    for (int row = 0; row < Hooks::WINDOW_ROWS; row += TAPS_AT_ONCE) {
      if (row + int(T::thread() / TAP) >= taps[part].rows) continue;
#pragma unroll
      for (int round = 0; round < ROUNDS_IN_TAP; ++round) {
        copy_async(place + row * TAP + 32 * round, source + row * FILTER_ROW + 32 * round);
      }
    }
  }

  // Stages an input that cannot be copied. Neighbouring threads follow it in global memory, and no
  // eight of them span two rows.
  INLINE void gather_input(const Step<Hooks>& step) const {
    constexpr int COLUMNS = (Hooks::HALO_COLUMNS + Hooks::GROUP - 1) / Hooks::GROUP * Hooks::GROUP;
    constexpr int PIXELS = Hooks::HALO_ROWS * COLUMNS, COUNT = PIXELS * PACKETS;
    constexpr bool ALONG_PIXELS = Hooks::LOADS_ALONG_PIXELS && PACKETS > 1;
#pragma unroll 2
    for (int first = 0; first < COUNT; first += THREADS) {
      const unsigned i = first + T::thread(), pixel = ALONG_PIXELS ? i % PIXELS : i / PACKETS;
      const int packet = ALONG_PIXELS ? i / PIXELS : i % PACKETS;
      const int row = pixel / COLUMNS, column = pixel % COLUMNS;
      if (i < COUNT && column < Hooks::HALO_COLUMNS) {
        step.input()[packet * Hooks::PLANE_PITCH + row * Hooks::ROW_PITCH + T::column_offset(column)] =
            hooks.input(tile.outer, tile.first_row() * Hooks::STRIDE_DOWN + row,
                        tile.first_column() * Hooks::STRIDE_ACROSS + column, step.depth_block * PACKETS + packet,
                        false, Packet{});
      }
    }
  }

  template <bool IS_INTERIOR>
  INLINE void copy_input(const Step<Hooks>& step) const {
    // Unrolled, an address that is not linear would need registers of its own in every round.
    strips.template each_packet<Hooks::IS_LINEAR_IN_PIXELS && Hooks::IS_LINEAR_IN_DEPTH ? 32 : 8>(
        step, [&](Packet* place, Source source, Index row, Index column, Index packet) {
          copy_async(place, source, hooks.has_source(tile.outer, row, column, packet, IS_INTERIOR));
        });
  }

  // Starts the copies that a step needs, as one group. Past the last step the group is empty.
  INLINE void fetch(const Step<Hooks>& step, int column, bool fetches_input) const {
    if (step.depth_block < hooks.depth_blocks()) {
#pragma unroll
      for (int part = 0; part < Hooks::PARTS; ++part) {
        const bool is_copied = Hooks::CODE_BITS == 0 && taps[part].has_column(column);
        if (is_copied) fetch_filter(step, part, column - taps[part].first_column);
      }
      if (fetches_input) {
        if constexpr (!Hooks::COPIES) gather_input(step);
        else if (is_interior) copy_input<true>(step);
        else copy_input<false>(step);
      }
    }
    commit_copies();
  }

  template <bool IS_INTERIOR>
  INLINE void transform(const Step<Hooks>& step) const {
    strips.template each_packet<2>(step, [&](Packet* place, Source, Index row, Index column, Index packet) {
      *place = hooks.input(tile.outer, row, column, packet, IS_INTERIOR, Packet(*place));
    });
  }

  // A copy cannot apply a prologue, so each thread does that afterwards to the packets that it copied.
  INLINE void apply_prologue(const Step<Hooks>& step) const {
    if constexpr (Hooks::COPIES && Hooks::TRANSFORMS) {
      if (is_interior) transform<true>(step);
      else transform<false>(step);
    }
  }
};
