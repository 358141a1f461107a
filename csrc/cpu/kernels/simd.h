// Vectors of the instruction set being compiled. Everything here has internal linkage and uses no inline function of
// the standard library, or the linker could pick one set's copy for another.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "mindiesd supports x86-64 and aarch64"
#endif

#define MINDIESD_INLINE inline __attribute__((always_inline))

namespace mindiesd::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes), may_alias));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes), may_alias));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

constexpr int round_up(int value, int multiple) { return (value + multiple - 1) / multiple * multiple; }
constexpr int smaller(int a, int b) { return a < b ? a : b; }

template <typename To, typename From>
MINDIESD_INLINE To cast_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

template <typename T>
MINDIESD_INLINE T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <typename T>
MINDIESD_INLINE void write(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

MINDIESD_INLINE Vec splat(float value) { return value - Vec{}; }
MINDIESD_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

MINDIESD_INLINE Bits lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Bits>(kNumbers);
}

MINDIESD_INLINE Bits widen(const void* source) {
#if defined(__AVX512F__)
  return cast_bits<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(source)));
#elif defined(__AVX2__)
  return cast_bits<Bits>(_mm256_cvtepu16_epi32(read<__m128i>(source)));
#else
  return __builtin_convertvector(read<HalfBits>(source), Bits);
#endif
}

MINDIESD_INLINE Vec load(const float* source) { return read<Vec>(source); }
MINDIESD_INLINE Vec load(const BFloat16* source) { return cast_bits<Vec>(widen(source) << 16); }

MINDIESD_INLINE Vec load(const Float16* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(source));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(source));
#else
  // Multiplying rebiases the exponent and normalises subnormals.
  const Bits half = widen(source), magnitude = (half & 0x7fff) << 13;
  const Bits finite = cast_bits<Bits>(cast_bits<Vec>(magnitude) * 0x1p112f);
  return cast_bits<Vec>((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (half & 0x8000) << 16);
#endif
}

MINDIESD_INLINE void store(float* target, Vec value) { write(target, value); }

MINDIESD_INLINE void store(BFloat16* target, Vec value) {
  const Bits bits = cast_bits<Bits>(value);
  const Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(target, __builtin_convertvector(value == value ? nearest_even : Bits{} + 0x7fc0, HalfBits));
}

MINDIESD_INLINE void store(Float16* target, Vec value) {
#if defined(__AVX512F__)
  write(target, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  write(target, vcvt_f16_f32(value));
#else
  const Bits bits = cast_bits<Bits>(value), magnitude = bits & 0x7fffffff;
  const Bits subnormal = cast_bits<Bits>(cast_bits<Vec>(magnitude) + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits too_large = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits half = magnitude >= 0x47800000 ? too_large : magnitude < 0x38800000 ? subnormal : normal;
  write(target, __builtin_convertvector(half | (bits >> 16 & 0x8000), HalfBits));
#endif
}

// Vector `index` of those at `source`, for sums. Each even and odd pair of them together holds the right elements.
template <typename T>
MINDIESD_INLINE Vec load_in_any_order(const T* source, int index) {
  return load(source + index * kLanes);
}

MINDIESD_INLINE Vec load_in_any_order(const BFloat16* source, int index) {
  const Bits pairs = read<Bits>(source + index / 2 * 2 * kLanes);
  return cast_bits<Vec>(index % 2 ? pairs & 0xffff0000 : pairs << 16);
}

template <typename T>
MINDIESD_INLINE void store_two(T* target, Vec first, Vec second) {
  store(target, first);
  store(target + kLanes, second);
}

#if defined(__AVX512F__)
MINDIESD_INLINE void store_two(BFloat16* target, Vec first, Vec second) {
#if defined(__AVX512BF16__)
  write(target, _mm512_cvtne2ps_pbh(second, first));
#else
  // Adds half a unit, except to NaNs and to ties below an even result.
  const auto rounded = [](Vec value) {
    const __m512i bits = cast_bits<__m512i>(value), half = _mm512_set1_epi32(0x8000);
    const __mmask16 numbers = _mm512_cmp_ps_mask(value, value, _CMP_ORD_Q);
    const __mmask16 up = _mm512_mask_cmpneq_epi32_mask(numbers, bits & _mm512_set1_epi32(0x1ffff), half);
    return _mm512_mask_add_epi32(bits, up, bits, half);
  };
  const __m512i upper_halves = cast_bits<__m512i>(lane_numbers() * 0x40004 + 0x30001);
  write(target, _mm512_permutex2var_epi16(rounded(first), upper_halves, rounded(second)));
#endif
}
#endif

// The first `count` lanes only, touching no memory past them.
template <typename T>
__attribute__((noinline)) Vec load_first(const T* source, int count) {
  T lanes[kLanes] = {};
  __builtin_memcpy(lanes, source, count * sizeof(T));
  return load(lanes);
}

template <typename T>
__attribute__((noinline)) void store_first(T* target, Vec value, int count) {
  T lanes[kLanes];
  store(lanes, value);
  __builtin_memcpy(target, lanes, count * sizeof(T));
}

template <typename To, typename From>
inline void convert_row(To* target, const From* source, int count) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(target + i, load(source + i));
  if (i < count) store_first(target + i, load_first(source + i, count - i), count - i);
}

// Each lane takes the value of lane number ^ kMask.
template <uint32_t kMask>
MINDIESD_INLINE Vec exchange(Vec v) {
#if defined(__clang__)
  return __builtin_shufflevector(v, lane_numbers() ^ kMask);
#else
  return __builtin_shuffle(v, lane_numbers() ^ kMask);
#endif
}

// Of kLanes vectors. Each step swaps the off-diagonal quarters of ever larger squares.
template <uint32_t kStep = 1>
MINDIESD_INLINE void transpose(Vec* rows) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & kStep) continue;
    const Vec upper = rows[i], lower = rows[i + kStep];
    rows[i] = (lane_numbers() & kStep) != 0 ? exchange<kStep>(lower) : upper;
    rows[i + kStep] = (lane_numbers() & kStep) != 0 ? lower : exchange<kStep>(upper);
  }
  if constexpr (2 * kStep < kLanes) transpose<2 * kStep>(rows);
}

MINDIESD_INLINE float sum_lanes(Vec v) {
  if constexpr (kLanes > 8) v += exchange<8>(v);
  if constexpr (kLanes > 4) v += exchange<4>(v);
  v += exchange<2>(v);
  return v[0] + v[1];
}

// (a, b) becomes (-b, a).
MINDIESD_INLINE Vec rotate_pairs(Vec v) {
  return cast_bits<Vec>(cast_bits<Bits>(exchange<1>(v)) ^ ~lane_numbers() << 31);
}

// 2^x for x <= 0; NaN stays NaN. The relative error is 2e-7. Results under 2^-100 become zero,
// because subnormal operands would stall the products that follow.
MINDIESD_INLINE Vec exp2_nonpositive(Vec x) {
#if defined(__AVX512F__)
  const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const Vec shifted = (x - 0.5f) + 0x1.8p23f;
  const Vec f = x - (shifted - 0x1.8p23f);
#endif
  // A minimax fit of 2^f on [0, 1] that is exact at 0.
  const Vec power =
      ((((0.0018671301f * f + 0.0090170304f) * f + 0.055799913f) * f + 0.24016445f) * f + 0.69315131f) * f + 1.0f;
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ), power, x);
#else
  return x < -100.0f ? Vec{} : power * cast_bits<Vec>((cast_bits<Bits>(shifted) + 127) << 23);
#endif
}

}  // namespace
}  // namespace mindiesd::cpu
