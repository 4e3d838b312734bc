// Brings a contraction's operands into ring buffers in shared memory.
//
// Copies are dealt to threads so that each of a thread's addresses is a constant distance from its
// first. It then works out one address for a step, and not one for each copy.

// A step of the main loop: a block of K, and the ring buffers that hold it and a column of taps.
template <class Hooks>
struct Step {
  typename Hooks::Index depth_block = 0;
  int input_buffer = 0, filter_buffer = 0;

  INLINE void advance_from(int column) {
    if (++filter_buffer == Hooks::STAGES) filter_buffer = 0;
    if (column + 1 < Hooks::WINDOW_COLUMNS) return;
    ++depth_block;
    if (Hooks::INPUT_BUFFERS > 1 && ++input_buffer == Hooks::INPUT_BUFFERS) input_buffer = 0;
  }
};

template <class Hooks>
struct Staging {
  using T = Tiling<Hooks>;
  using Index = typename Hooks::Index;
  using Packet = typename T::Packet;
  static constexpr int THREADS = Hooks::THREADS, PACKETS = Hooks::PACKETS;

  const Hooks& hooks;
  const Tile<Hooks>& tile;
  const Vector<Taps, Hooks::PARTS>& taps;
  // Whether no padding lies under the tile, so that the hooks need not test rows and columns.
  bool is_interior;

  static INLINE Packet* input(const Step<Hooks>& step) {
    return reinterpret_cast<Packet*>(shared_memory()) + step.input_buffer * T::INPUT_SIZE;
  }

  static INLINE Packet* filter(const Step<Hooks>& step) {
    Packet* const first = reinterpret_cast<Packet*>(shared_memory()) + Hooks::INPUT_BUFFERS * T::INPUT_SIZE;
    return first + step.filter_buffer * T::FILTER_SIZE;
  }

  // Calls `action(place, row, column, packet)` for one packet of the halo tile.
  template <class Action>
  INLINE void visit(const Step<Hooks>& step, int offset, int row, int column, int packet, Action action) const {
    action(input(step) + packet * Hooks::PLANE_PITCH + row * Hooks::ROW_PITCH + offset,
           tile.first_row() * Hooks::STRIDE_DOWN + row, tile.first_column() * Hooks::STRIDE_ACROSS + column,
           step.depth_block * PACKETS + packet);
  }

  // Visits this thread's share of an input that is gathered element by element. Neighbouring
  // threads follow the input in global memory, and no eight of them span two rows.
  template <class Action>
  INLINE void each_gathered(const Step<Hooks>& step, Action action) const {
    constexpr int COLUMNS = (Hooks::HALO_COLUMNS + Hooks::GROUP - 1) / Hooks::GROUP * Hooks::GROUP;
    constexpr int PIXELS = Hooks::HALO_ROWS * COLUMNS, COUNT = PIXELS * PACKETS;
#pragma unroll 2
    for (int first = 0; first < COUNT; first += THREADS) {
      const unsigned i = first + T::thread(), pixel = Hooks::LOADS_ALONG_PIXELS ? i % PIXELS : i / PACKETS;
      const int packet = Hooks::LOADS_ALONG_PIXELS ? i / PIXELS : i % PACKETS, column = pixel % COLUMNS;
      if (i < COUNT && column < Hooks::HALO_COLUMNS) {
        visit(step, T::column_offset(column), pixel / COLUMNS, column, packet, action);
      }
    }
  }

  static constexpr __device__ int strip_width(int columns) {
    return columns < 2 * Hooks::GROUP ? Hooks::GROUP : 2 * strip_width(columns / 2);
  }

  // Visits this thread's share of an input that is copied, from column FIRST on. The halo tile is cut
  // into strips whose widths are powers of two, such as 8 and 2 for 10 columns, or 16 for 15. Within a
  // strip, each round moves every thread by the same rows and columns.
  template <int MOST_UNROLLED, int FIRST = 0, class Action>
  INLINE void each_copied(const Step<Hooks>& step, Action action) const {
    constexpr int REST = Hooks::HALO_COLUMNS - FIRST, WIDTH = strip_width(REST + REST / 6);
    constexpr int AT_ONCE = THREADS / PACKETS, PIXELS = Hooks::HALO_ROWS * WIDTH;
    constexpr int ROUNDS = (PIXELS + AT_ONCE - 1) / AT_ONCE;
    const unsigned pixel = T::thread() / PACKETS;
    const int first_row = pixel / WIDTH, first_column = FIRST + pixel % WIDTH;
#pragma unroll(ROUNDS <= MOST_UNROLLED ? ROUNDS : 2)
    for (unsigned passed = 0; passed < PIXELS; passed += AT_ONCE) {
      const int down = passed / WIDTH, across = AT_ONCE < WIDTH ? passed % WIDTH : 0;
      const int offset = across % Hooks::STRIDE_ACROSS == 0
                             ? T::column_offset(first_column) + across / Hooks::STRIDE_ACROSS
                             : T::column_offset(first_column + across);
      if ((PIXELS % AT_ONCE == 0 || passed + pixel < PIXELS) && (WIDTH <= REST || pixel % WIDTH < REST)) {
        visit(step, offset, first_row + down, first_column + across, T::thread() % PACKETS, action);
      }
    }
    if constexpr (WIDTH < REST) each_copied<MOST_UNROLLED, FIRST + WIDTH>(step, action);
  }

  template <bool IS_INTERIOR>
  INLINE void copy_input(const Step<Hooks>& step) const {
    each_copied<Hooks::UNROLLED_COPIES>(step, [&](Packet* place, Index row, Index column, Index packet) {
      copy_async(place, hooks.source(tile.outer, row, column, packet),
                 hooks.has_source(tile.outer, row, column, packet, IS_INTERIOR));
    });
  }

  INLINE void fetch_input(const Step<Hooks>& step) const {
    if constexpr (!Hooks::COPIES) {
      each_gathered(step, [&](Packet* place, Index row, Index column, Index packet) {
        *place = hooks.input(tile.outer, row, column, packet, false, Packet{});
      });
    } else if (is_interior) {
      copy_input<true>(step);
    } else {
      copy_input<false>(step);
    }
  }

  // Copies one column of a part's taps. A warp takes an unbroken share of each tap, since a copy
  // instruction reaches only 2 KB either way from the address in its registers.
  INLINE void fetch_filter(const Step<Hooks>& step, int part, int column) const {
    constexpr int TAP = T::TAP_SIZE, ROW_PITCH = Hooks::WINDOW_COLUMNS * TAP;
    constexpr int ROUNDS = TAP > THREADS ? TAP / THREADS : 1, ROWS_AT_ONCE = TAP < THREADS ? THREADS / TAP : 1;
    const unsigned thread = T::thread(), first_row = thread / TAP;
    const unsigned first = (thread / 32 * ROUNDS * 32 + thread % 32) % TAP;
    const Index block = tile.channel_block * hooks.depth_blocks() + step.depth_block;
    const Packet* const source = reinterpret_cast<const Packet*>(hooks.filter(tile.outer, part)) +
                                 (block * Hooks::WINDOW_ROWS * ROW_PITCH + column * TAP + int(first_row * ROW_PITCH + first));
    Packet* const place = filter(step) + (taps[part].rows_before + first_row) * TAP + first;
#pragma unroll
    for (int row = 0; row < Hooks::WINDOW_ROWS; row += ROWS_AT_ONCE) {
      if (row + int(first_row) >= taps[part].rows) continue;
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
        copy_async(place + row * TAP + 32 * round, source + row * ROW_PITCH + 32 * round);
      }
    }
  }

  // Starts the copies that a step needs, as one group. Past the last step the group is empty.
  INLINE void fetch(const Step<Hooks>& step, int column, bool fetches_input) const {
    if (step.depth_block < hooks.depth_blocks()) {
#pragma unroll
      for (int part = 0; part < Hooks::PARTS; ++part) {
        if (taps[part].has_column(column)) fetch_filter(step, part, column - taps[part].first_column);
      }
      if (fetches_input) fetch_input(step);
    }
    commit_copies();
  }

  template <bool IS_INTERIOR>
  INLINE void transform(const Step<Hooks>& step) const {
    constexpr int MOST_UNROLLED = IS_INTERIOR ? Hooks::UNROLLED_PROLOGUES : 2;
    each_copied<MOST_UNROLLED>(step, [&](Packet* place, Index row, Index column, Index packet) {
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
