// Attention's two products for one warp, in each precision. The scores lie in the same registers in
// all three, and become the second product's left operand without leaving them.
//
// `score` multiplies the staged queries and keys, `add_values` adds the weighted values to the sums,
// and `write_sums` puts a thread's share of one row of sums in order.

// The first product on tensor cores. Counted in packets, half and tf32 have the same fragments.
template <class T, class Operand>
struct TensorScores {
  static INLINE void score(typename T::Scores& scores) {
    constexpr int PACKETS = T::Keys::PACKETS;
    const int lane = T::lane();
    const auto* const queries = T::Queries::at(T::first_row() + lane % 16, lane / 16);
    const auto* const keys = T::Keys::at(T::first_key() + lane / 16 * 8 + lane % 8, lane / 8 % 2);
    scores = {};
#pragma unroll(PACKETS <= 16 ? PACKETS / 2 : 4)
    for (int packet = 0; packet < PACKETS; packet += 2) {
      unsigned a[T::DOWN][4], b[4];
#pragma unroll
      for (int i = 0; i < T::DOWN; ++i) load_matrices(a[i], queries + packet * T::Queries::PITCH + 16 * i);
#pragma unroll
      for (int j = 0; j < T::KEYS / 8; ++j) {
        if (j % 2 == 0) load_matrices(b, keys + packet * T::Keys::PITCH + 8 * j);
#pragma unroll
        for (int i = 0; i < T::DOWN; ++i) multiply_add<Operand, 2>(scores.words[i][j], a[i], b + j % 2 * 2);
      }
    }
  }
};

template <class T>
struct HalfProducts : TensorScores<T, Half> {
  static INLINE unsigned to_halves(float low, float high) {
    return bit_cast<unsigned>(Vector<Half, 2>{{to_half(low), to_half(high)}});
  }

  static INLINE void add_values(typename T::Sums& sums, const typename T::Scores& weights) {
    const auto* const values = T::Values::at(T::first_key() + T::lane() % 16, T::lane() / 16);
#pragma unroll
    for (int key = 0; key < T::KEYS; key += 16) {
      unsigned a[T::DOWN][4], b[4];
#pragma unroll
      for (int r = 0; r < T::OWN_ROWS; ++r) {
#pragma unroll
        for (int packet = 0; packet < 2; ++packet) {
          const int i = key / 4 + 2 * packet;
          a[r / 2][2 * packet + r % 2] = to_halves(weights.at(r, i), weights.at(r, i + 1));
        }
      }
#pragma unroll
      for (int j = 0; j < T::COLUMNS / 8; ++j) {
        if (j % 2 == 0) load_transposed_matrices(b, values + j * T::Values::PITCH + key);
#pragma unroll
        for (int i = 0; i < T::DOWN; ++i) multiply_add<Half, 2>(sums.words[i][j], a[i], b + j % 2 * 2);
      }
    }
  }

  static INLINE void write_sums(float* row, const typename T::Sums& sums, int r) {
#pragma unroll
    for (int j = 0; j < T::COLUMNS / 8; ++j) {
      store(row + 8 * j + T::lane() % 4 * 2, Vector<float, 2>{{sums.at(r, 2 * j), sums.at(r, 2 * j + 1)}});
    }
  }
};

// ldmatrix cannot transpose floats, so a thread loads packets of the values itself. A product does not
// depend on the order of its keys or its columns, and both are dealt to suit that. A thread's two keys
// take its two places along K, and a packet's four columns go to four fragments.
template <class T>
struct Tf32Products : TensorScores<T, float> {
  static INLINE void add_values(typename T::Sums& sums, const typename T::Scores& weights) {
    const auto* const values = T::Values::at(T::own_pair(0), T::lane() / 4);
#pragma unroll
    for (int pair = 0; pair < T::OWN_PAIRS; ++pair) {
      unsigned a[T::DOWN][4];
#pragma unroll
      for (int r = 0; r < T::OWN_ROWS; ++r) {
#pragma unroll
        for (int key = 0; key < 2; ++key) {
          a[r / 2][2 * key + r % 2] = round_to_tf32(bit_cast<unsigned>(weights.at(r, 2 * pair + key)));
        }
      }
#pragma unroll
      for (int first = 0; first < T::COLUMNS / 8; first += 4) {
        const auto* const place = values + 2 * first * T::Values::PITCH + 8 * pair;
        const auto even = place[0], odd = place[1];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const unsigned b[2] = {bit_cast<unsigned>(even[j]), bit_cast<unsigned>(odd[j])};
#pragma unroll
          for (int i = 0; i < T::DOWN; ++i) multiply_add<float, 2>(sums.words[i][first + j], a[i], b);
        }
      }
    }
  }

  static INLINE void write_sums(float* row, const typename T::Sums& sums, int r) {
#pragma unroll
    for (int packet = 0; packet < T::COLUMNS / 16; ++packet) {
      const int i = packet / 2 * 8 + packet % 2;
      const Vector<float, 4> four = {{sums.at(r, i), sums.at(r, i + 2), sums.at(r, i + 4), sums.at(r, i + 6)}};
      store(row + packet / 2 * 32 + T::lane() % 4 * 8 + packet % 2 * 4, four);
    }
  }
};

// True float32, in register tiles. The four threads that share a row each sum every fourth packet of
// its columns, and take one another's weights in turn.
template <class T>
struct FloatProducts {
  using Packet = Vector<float, 4>;

  static INLINE void score(typename T::Scores& scores) {
    scores = {};
#pragma unroll 2
    for (int packet = 0; packet < T::Keys::PACKETS; ++packet) {
      Packet queries[T::OWN_ROWS];
#pragma unroll
      for (int r = 0; r < T::OWN_ROWS; ++r) queries[r] = *T::Queries::at(T::own_row(r), packet);
#pragma unroll
      for (int i = 0; i < 2 * T::OWN_PAIRS; ++i) {
        const Packet key = *T::Keys::at(T::own_pair(i / 2) + i % 2, packet);
#pragma unroll
        for (int k = 0; k < 4 * T::OWN_ROWS; ++k) scores.at(k / 4, i) += queries[k / 4][k % 4] * key[k % 4];
      }
    }
  }

  static INLINE void add_values(typename T::Sums& sums, const typename T::Scores& weights) {
#pragma unroll 1
    for (int turn = 0; turn < 4; ++turn) {
      const Packet* const values = T::Values::at(T::own_pair(0) ^ 2 * turn, T::lane() % 4);
#pragma unroll
      for (int i = 0; i < 2 * T::OWN_PAIRS; ++i) {
        float weight[T::OWN_ROWS];
#pragma unroll
        for (int r = 0; r < T::OWN_ROWS; ++r) weight[r] = shuffle_xor(weights.at(r, i), turn);
#pragma unroll
        for (int first = 0; first < T::COLUMNS / 4; first += 4) {
          const Packet value = values[first * T::Values::PITCH + i / 2 * 8 + i % 2];
#pragma unroll
          for (int k = 0; k < 4 * T::OWN_ROWS; ++k) sums.at(k / 4, first + k % 4) += weight[k / 4] * value[k % 4];
        }
      }
    }
  }

  static INLINE void write_sums(float* row, const typename T::Sums& sums, int r) {
#pragma unroll
    for (int i = 0; i < T::COLUMNS / 4; i += 4) {
      store(row + 4 * (i + T::lane() % 4), Packet{{sums.at(r, i), sums.at(r, i + 1), sums.at(r, i + 2), sums.at(r, i + 3)}});
    }
  }
};
