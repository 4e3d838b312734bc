// Vectors, and the scalar functions whose meaning differs from C++'s.

#define INLINE __device__ __forceinline__

// Neighbouring elements that one thread moves together, 16 bytes at a time at most.
template <class T, int WIDTH>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Vector {
  T lanes[WIDTH];
  INLINE T& operator[](int lane) { return lanes[lane]; }
  INLINE const T& operator[](int lane) const { return lanes[lane]; }
};

template <int WIDTH, class T>
INLINE Vector<T, WIDTH> load(const T* address) {
  return *reinterpret_cast<const Vector<T, WIDTH>*>(address);
}

template <int WIDTH, class T>
INLINE void store(T* address, const Vector<T, WIDTH>& value) {
  *reinterpret_cast<Vector<T, WIDTH>*>(address) = value;
}

// bfloat16, a storage format like Half: the upper half of a float. Cards before sm_80 have no
// instruction for it.
struct BFloat {
  unsigned short bits;
};

INLINE float from_bfloat(BFloat value) { return bit_cast<float>(unsigned(value.bits) << 16); }

// Rounds to the nearest, and to the even one of a tie. A NaN keeps what it can of its payload.
INLINE BFloat to_bfloat(float value) {
  const unsigned bits = bit_cast<unsigned>(value), upper = bits >> 16;
  const unsigned rounded = (bits + 0x7fff + (upper & 1)) >> 16;
  return {static_cast<unsigned short>(value == value ? rounded : upper & 0x7f ? upper : upper | 0x40)};
}

// Unlike fmaxf and fminf, these carry NaN.
template <class T>
INLINE T maximum(T a, T b) { return b > a || b != b ? b : a; }

template <class T>
INLINE T minimum(T a, T b) { return b < a || b != b ? b : a; }

template <class T>
INLINE T floor_divide(T a, T positive) { return a < 0 ? ~(~a / positive) : a / positive; }

// Integer division is total: a divisor of 0 gives 0, and the one overflow wraps.
template <class T>
INLINE T safe_divide(T a, T b) {
  return b == 0 ? T(0) : b < T(1) && b == T(-1) ? T(0ull - a) : T(a / b);
}

template <class T>
INLINE T safe_remainder(T a, T b) { return b == 0 || (b < T(1) && b == T(-1)) ? T(0) : T(a % b); }

// A count outside the width shifts every bit out.
template <class T>
INLINE T safe_shift_left(T a, T count) {
  return static_cast<unsigned long long>(count) < 8 * sizeof(T) ? T((0ull + a) << count) : T(0);
}

template <class T>
INLINE T safe_shift_right(T a, T count) {
  const bool fits = static_cast<unsigned long long>(count) < 8 * sizeof(T);
  return fits ? T(a >> count) : T(a >> (8 * sizeof(T) - 1) >> 1);
}

template <class Integer, class Float>
INLINE Integer saturate(Float x, Integer least, Integer most) {
  return x != x ? Integer(0) : x <= Float(least) ? least : x >= Float(most) ? most : Integer(x);
}
