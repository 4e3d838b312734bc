// The state of a softmax that meets its scores a tile at a time.

constexpr float LOWEST = -0x1.fffffep127f;

INLINE float minus_infinity() { return bit_cast<float>(0xff800000u); }

// exp(score - largest). The difference comes first, and is never fused with a product in the score. So it
// is exactly 0 for the largest, and a mask of the lowest float does not overflow.
INLINE float weight_of(float score, float largest) { return exp2f(__fsub_rn(score, largest) * 1.442695041f); }

// For each of a thread's rows: the largest score so far, and its share of the weights' total and of the
// weighted sums, both relative to that. The largest starts finite, so that minus infinity weighs 0.
template <class T>
struct OnlineSoftmax {
  static constexpr int SUMS = T::COLUMNS / 4;
  float largest[T::OWN_ROWS], total[T::OWN_ROWS] = {};
  typename T::Sums sums = {};

  INLINE OnlineSoftmax() {
#pragma unroll
    for (int r = 0; r < T::OWN_ROWS; ++r) largest[r] = LOWEST;
  }

  // Turns scores into weights, and rescales the state to match them. A NaN is never the largest, but
  // its weight is NaN.
  INLINE void weigh(typename T::Scores& scores) {
#pragma unroll
    for (int r = 0; r < T::OWN_ROWS; ++r) {
      float most = largest[r];
#pragma unroll
      for (int i = 0; i < 2 * T::OWN_PAIRS; ++i) most = fmaxf(most, scores.at(r, i));
      most = fmaxf(most, shuffle_xor(most, 1));
      most = fmaxf(most, shuffle_xor(most, 2));
      const float shrinking = weight_of(largest[r], most);
      largest[r] = most;
      total[r] *= shrinking;
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums.at(r, i) *= shrinking;
#pragma unroll
      for (int i = 0; i < 2 * T::OWN_PAIRS; ++i) total[r] += scores.at(r, i) = weight_of(scores.at(r, i), most);
    }
  }

  // A row's sums, and then its total.
  INLINE float& term(int r, int i) { return i < SUMS ? sums.at(r, i) : total[r]; }
};

// Compensated summation of an `OnlineSoftmax`, which keeps its error from growing with the number of keys.
// After each run of steps the sums are added to totals, and the rounding error of that starts the next run.
//
// The totals are relative to a score that follows the largest only in steps of more than 1. Rescaled after
// every run, they would gather a rounding each time and fade too slowly to lose it.
template <class T>
struct SoftmaxTotals {
  static constexpr int TERMS = OnlineSoftmax<T>::SUMS + 1;
  // Volatile, so that they lie in local memory and leave the registers to the sums.
  volatile float totals[T::OWN_ROWS][TERMS], reference[T::OWN_ROWS];

  INLINE void clear() {
#pragma unroll 1
    for (int r = 0; r < T::OWN_ROWS; ++r) {
      reference[r] = LOWEST;
#pragma unroll 1
      for (int i = 0; i < TERMS; ++i) totals[r][i] = 0;
    }
  }

  INLINE void take(OnlineSoftmax<T>& softmax) {
#pragma unroll
    for (int r = 0; r < T::OWN_ROWS; ++r) {
      const float largest = softmax.largest[r], old = reference[r];
      const float next = largest - old > 1 ? largest : old;
      const float shrinking = weight_of(old, next), there = weight_of(largest, next), back = weight_of(next, largest);
      reference[r] = next;
#pragma unroll
      for (int i = 0; i < TERMS; ++i) {
        const float before = totals[r][i] * shrinking, sum = softmax.term(r, i) * there;
        const float after = before + sum, rest = (before - after) + sum;
        totals[r][i] = after;
        // Once a total is infinite, the rest is not a number to keep.
        softmax.term(r, i) = fabsf(rest) <= -LOWEST ? rest * back : 0;
      }
    }
  }

  INLINE void give_back(OnlineSoftmax<T>& softmax) const {
#pragma unroll
    for (int r = 0; r < T::OWN_ROWS; ++r) {
      const float back = weight_of(reference[r], softmax.largest[r]);
#pragma unroll
      for (int i = 0; i < TERMS; ++i) softmax.term(r, i) += totals[r][i] * back;
    }
  }
};
