// The SIMD layer in plain C++. It runs anywhere, and it defines what each of the other layers must do.
#pragma once

#include "common/number_formats.h"

// Each operation here is a loop already. Unrolling the kernels' loops around them would only slow the build.
#undef TLLM_UNROLL
#define TLLM_UNROLL

namespace tllm::TLLM_PATH {

constexpr int kLanes = 4;

struct Floats {
  float v[kLanes];
};

// kLanes 32-bit words, read as bytes or as dot-product accumulators.
struct Words {
  uint32_t v[kLanes];
};

// 32 16-bit integers, in an order of the layer's choice.
struct Shorts {
  int16_t v[32];
};

template <class Vector, class Lane>
inline Vector each_lane(Lane lane) {
  Vector out;
  for (int i = 0; i < kLanes; ++i) out.v[i] = lane(i);
  return out;
}
#define TLLM_FLOATS(lane) each_lane<Floats>([&](int i) { return lane; })
#define TLLM_WORDS(lane) each_lane<Words>([&](int i) { return static_cast<uint32_t>(lane); })

inline void prefetch([[maybe_unused]] const void* p) {
#if defined(__GNUC__)
  __builtin_prefetch(p);
#endif
}

inline Floats splat(float x) { return {{x, x, x, x}}; }
template <class T>
inline Floats load(const T* p) {
  return TLLM_FLOATS(to_float(p[i]));
}
// E4M3 loads as its value over kE4m3ShiftFactor; callers fold that into a scale they apply anyway.
inline Floats load(const E4m3* p) { return TLLM_FLOATS(to_float(p[i]) * (1 / kE4m3ShiftFactor)); }
// The same, for codes known to be positive. A negative code gives garbage.
inline Floats load_positive(const E4m3* p) { return load(p); }
inline void store(float* p, Floats a) { std::memcpy(p, a.v, sizeof a.v); }

inline Floats operator+(Floats a, Floats b) { return TLLM_FLOATS(a.v[i] + b.v[i]); }
inline Floats operator-(Floats a, Floats b) { return TLLM_FLOATS(a.v[i] - b.v[i]); }
inline Floats operator*(Floats a, Floats b) { return TLLM_FLOATS(a.v[i] * b.v[i]); }
inline Floats operator/(Floats a, Floats b) { return TLLM_FLOATS(a.v[i] / b.v[i]); }
inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
// A NaN in b comes through min and max. A NaN in a may or may not.
inline Floats min(Floats a, Floats b) { return TLLM_FLOATS(a.v[i] < b.v[i] ? a.v[i] : b.v[i]); }
inline Floats max(Floats a, Floats b) { return TLLM_FLOATS(a.v[i] > b.v[i] ? a.v[i] : b.v[i]); }
// a < b ? x : y
inline Floats select_less(Floats a, Floats b, Floats x, Floats y) {
  return TLLM_FLOATS(a.v[i] < b.v[i] ? x.v[i] : y.v[i]);
}
inline Floats and_bits(Floats a, uint32_t mask) {
  return TLLM_FLOATS(bit_cast<float>(bit_cast<uint32_t>(a.v[i]) & mask));
}
// Moves the lowest bits of each float into its exponent field.
inline Floats shift_to_exponent(Floats a) {
  return TLLM_FLOATS(bit_cast<float>(bit_cast<uint32_t>(a.v[i]) << 23));
}
inline float sum(Floats a) { return (a.v[0] + a.v[1]) + (a.v[2] + a.v[3]); }
inline float maximum(Floats a) { return std::fmax(std::fmax(a.v[0], a.v[1]), std::fmax(a.v[2], a.v[3])); }
// The first four lanes get the sum, or the maximum, of a, b, c and d.
inline Floats sums(Floats a, Floats b, Floats c, Floats d) { return {{sum(a), sum(b), sum(c), sum(d)}}; }
inline Floats maxima(Floats a, Floats b, Floats c, Floats d) {
  return {{maximum(a), maximum(b), maximum(c), maximum(d)}};
}
inline void store4(float* p, Floats a) { store(p, a); }

inline Words load_words(const void* p) {
  Words out;
  std::memcpy(out.v, p, sizeof out.v);
  return out;
}
inline Words splat_word(uint32_t x) { return {{x, x, x, x}}; }

// Replaces the low (kShift = 0) or high (4) nibble of each byte by table[nibble].
template <int kShift>
inline Words lookup_nibbles(const int8_t* table, Words a) {
  const auto byte = [&](uint32_t word, int at) {
    return uint32_t{static_cast<uint8_t>(table[(word >> (at + kShift)) & 15])} << at;
  };
  return TLLM_WORDS(byte(a.v[i], 0) | byte(a.v[i], 8) | byte(a.v[i], 16) | byte(a.v[i], 24));
}

// Dot products of four bytes a lane. An accumulator may be two 16-bit halves, so callers keep the
// magnitudes that meet in it under 2^15, start it with accumulator_word and read it with dot_total.
inline uint32_t accumulator_word(int start) { return static_cast<uint32_t>(start); }
inline uint32_t multiplier_word(int multiplier) { return static_cast<uint32_t>(multiplier); }

inline uint32_t dot4(uint32_t unsigned_bytes, uint32_t signed_bytes) {
  int total = 0;
  for (int at = 0; at < 32; at += 8) {
    total += static_cast<uint8_t>(unsigned_bytes >> at) * static_cast<int8_t>(signed_bytes >> at);
  }
  return static_cast<uint32_t>(total);
}
// Codes from 0 to 127 times a signed query.
inline Words dot_keys(Words acc, Words codes, Words query) {
  return TLLM_WORDS(acc.v[i] + dot4(codes.v[i], query.v[i]));
}
// Weights from 0 to 255 times signed codes, to which the caller has added kValueBias.
constexpr int kValueBias = 0;
inline Words dot_values(Words acc, Words weights, Words codes) { return dot_keys(acc, weights, codes); }
inline Floats dot_total(Words acc) { return TLLM_FLOATS(static_cast<float>(static_cast<int32_t>(acc.v[i]))); }
// The total times a multiplier_word. Both are under 2^15.
inline Floats dot_total(Words acc, Words multiplier) {
  return dot_total(TLLM_WORDS(acc.v[i] * multiplier.v[i]));
}

// Rounds 32 floats from 0 to 2^15. NaN gives any value.
inline Shorts round_to_shorts(const Floats* a) {
  Shorts out;
  for (int i = 0; i < 32; ++i) {
    out.v[i] = static_cast<int16_t>(bit_cast<uint32_t>(a[i / kLanes].v[i % kLanes] + 0x1p23f) & 0x7FFF);
  }
  return out;
}
// Stores round(a * b / 2^15) as 32 bytes. Values 4i to 4i + 3 land in word quad_slot(i).
inline void store_products(uint32_t* p, const Shorts& a, const Shorts& b) {
  uint8_t bytes[32];
  for (int i = 0; i < 32; ++i) bytes[i] = static_cast<uint8_t>((a.v[i] * b.v[i] + 0x4000) >> 15);
  std::memcpy(p, bytes, sizeof bytes);
}
constexpr int quad_slot(int quad) { return quad; }

#undef TLLM_FLOATS
#undef TLLM_WORDS

}  // namespace tllm::TLLM_PATH
