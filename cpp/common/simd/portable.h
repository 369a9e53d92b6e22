// The SIMD layer in plain C++. It runs anywhere, and it defines what each of the other layers must do.
#pragma once

#include "common/number_formats.h"

// Each operation here is a loop already. Unrolling the kernels' loops around them would only slow the build.
#undef TLLM_UNROLL
#define TLLM_UNROLL

namespace tllm::TLLM_PATH {

// Wide, so that each operation is a loop that compilers vectorize for whatever the target has.
constexpr int kLanes = 16;

struct Floats {
  float v[kLanes];
};

// kLanes 32-bit words, read as bytes or as dot-product accumulators. Compilers vectorize 16-bit halves best.
struct Words {
  uint16_t v[2 * kLanes];
};

// 32 16-bit integers, in an order of the layer's choice.
struct Shorts {
  int16_t v[32];
};

template <class Vector, class Lane>
inline Vector each_lane(Lane lane) {
  Vector out;
  for (size_t i = 0; i < sizeof out.v / sizeof out.v[0]; ++i) out.v[i] = lane(i);
  return out;
}
#define TLLM_FLOATS(lane) each_lane<Floats>([&](size_t i) { return lane; })
#define TLLM_WORDS(lane) each_lane<Words>([&](size_t i) { return static_cast<uint16_t>(lane); })

inline void prefetch([[maybe_unused]] const void* p) {
#if defined(__GNUC__)
  __builtin_prefetch(p);
#endif
}

inline Floats splat(float x) {
  return each_lane<Floats>([&](size_t) { return x; });
}
template <class T>
inline Floats load(const T* p) {
  return TLLM_FLOATS(to_float(p[i]));
}
// E4M3 loads as its value over kE4m3ShiftFactor; callers fold that into a scale they apply anyway.
inline Floats load(const E4m3* p) { return TLLM_FLOATS(to_float(p[i]) * (1 / kE4m3ShiftFactor)); }
// The same, for codes known to be positive. The code 0xFF gives NaN, and other negative ones garbage.
inline Floats load_positive(const E4m3* p) {
  return TLLM_FLOATS(to_float(Fp16{static_cast<uint16_t>(p[i].bits << 7)}));
}
inline void store(float* p, Floats a) { memcpy(p, a.v, sizeof a.v); }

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
inline Floats shift_to_exponent(Floats a) { return TLLM_FLOATS(bit_cast<float>(bit_cast<uint32_t>(a.v[i]) << 23)); }
template <class Join>
inline float reduce(Floats a, Join join) {
  for (int width = kLanes / 2; width > 0; width /= 2) {
    for (int i = 0; i < width; ++i) a.v[i] = join(a.v[i], a.v[i + width]);
  }
  return a.v[0];
}
inline float sum(Floats a) {
  return reduce(a, [](float x, float y) { return x + y; });
}
inline float maximum(Floats a) {
  return reduce(a, [](float x, float y) { return x > y ? x : y; });
}
// The first four lanes get the sum, or the maximum, of a, b, c and d.
inline Floats sums(Floats a, Floats b, Floats c, Floats d) { return {{sum(a), sum(b), sum(c), sum(d)}}; }
inline Floats maxima(Floats a, Floats b, Floats c, Floats d) {
  return {{maximum(a), maximum(b), maximum(c), maximum(d)}};
}
inline void store4(float* p, Floats a) { memcpy(p, a.v, 4 * sizeof(float)); }

inline Words load_words(const void* p) {
  Words out;
  memcpy(out.v, p, sizeof out.v);
  return out;
}
// Byte j of word i is p[j * stride + i].
inline Words interleave_bytes(const uint8_t* p, int stride) {
  uint8_t bytes[4 * kLanes];
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = p[i % 4 * stride + i / 4];
  return load_words(bytes);
}
inline void store_words(void* p, Words a) { memcpy(p, a.v, sizeof a.v); }
inline Words splat_word(uint32_t x) {
  uint32_t words[kLanes];
  for (uint32_t& word : words) word = x;
  return load_words(words);
}

// Turns the 128 bytes of an NVFP4 block from the values' order into the keys'. kernels/nvfp4_kv/nvfp4.h has both.
inline void transpose_codes(const uint8_t* from, uint8_t* to) {
  for (int i = 0; i < 4; ++i) {
    uint8_t* out = to + i % 2 * 64 + i / 2 * 32;
    for (int byte = 0; byte < 16; ++byte) {
      const int source = 32 * i + byte % 4 * 4 + byte / 4, low = from[source], high = from[source + 16];
      out[byte] = static_cast<uint8_t>((low & 15) | high << 4),
      out[16 + byte] = static_cast<uint8_t>(low >> 4 | (high & 0xF0));
    }
  }
}

// Replaces the low (kShift = 0) or high (4) nibble of each byte by table[nibble].
template <int kShift>
inline Words lookup_nibbles(const int8_t* table, Words a) {
  // Most tables are their first entry plus twice the E2M1 values, or plus the signed 4-bit integers. Without a byte
  // shuffle, computing those is faster. No other table that is in use has such an entry 7 or 8.
  uint8_t bytes[sizeof a];
  memcpy(bytes, &a, sizeof a);
  if (table[7] != table[0] + 12 && table[8] != table[0] - 8) {
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(table[byte >> kShift & 15]);
    return load_words(bytes);
  }
  if (table[8] != table[0]) {
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(table[8] + ((byte >> kShift & 15) ^ 8));
    return load_words(bytes);
  }
  for (uint8_t& byte : bytes) {
    const uint8_t code = byte >> kShift, m = code & 7;
    const uint8_t doubled = m + (m > 4 ? m - 4 : 0) + (m == 7 ? 2 : 0);
    byte = static_cast<uint8_t>(code & 8 ? table[0] - doubled : table[0] + doubled);
  }
  return load_words(bytes);
}

// 16 integers, to look nibbles up in.
struct NibbleTable {
  float v[16];
};
inline NibbleTable nibble_table(const int8_t* values) {
  return each_lane<NibbleTable>([&](size_t i) { return values[i]; });
}
// out[j] is kNibbleFactor times the table's value for nibble j of each word.
constexpr float kNibbleFactor = 1;
inline void expand_nibbles(const NibbleTable& table, Words a, Floats* out) {
  uint32_t words[kLanes];
  memcpy(words, &a, sizeof a);
  for (int j = 0; j < 8; ++j) out[j] = TLLM_FLOATS(table.v[words[i] >> 4 * j & 15]);
}

// Dot products of four bytes a lane. An accumulator may be two 16-bit halves, so callers keep the magnitudes that meet
// in it under 2^15, start it with accumulator_word and read it with dot_total.
constexpr bool kWideAccumulator = false;  // If true, it has 32 bits, and dot_keys takes any byte as a code.
constexpr bool kSignedCodes = false;      // Whether it then reads them as signed.
inline uint32_t accumulator_word(int start) { return static_cast<uint16_t>(start); }
inline uint32_t multiplier_word(int multiplier) { return bit_cast<uint32_t>(static_cast<float>(multiplier)); }

// Codes from 0 to 127 times a signed query.
inline Words dot_keys(Words acc, Words codes, Words query) {
  return TLLM_WORDS(acc.v[i] + (codes.v[i] & 255) * (static_cast<int16_t>(query.v[i] << 8) >> 8) +
                    (codes.v[i] >> 8) * (static_cast<int16_t>(query.v[i]) >> 8));
}
// Weights from 0 to 255 times signed codes, to which the caller has added kValueBias.
constexpr int kValueBias = 0;
inline Words dot_values(Words acc, Words weights, Words codes) { return dot_keys(acc, weights, codes); }
inline Floats dot_total(Words acc) {
  int32_t words[kLanes];
  memcpy(words, &acc, sizeof acc);
  return TLLM_FLOATS(static_cast<float>((words[i] >> 16) + static_cast<int16_t>(words[i])));
}
// The total times a multiplier_word. Both are under 2^15.
inline Floats dot_total(Words acc, Words multiplier) { return dot_total(acc) * bit_cast<Floats>(multiplier); }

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
  memcpy(p, bytes, sizeof bytes);
}
constexpr int quad_slot(int quad) { return quad; }

#undef TLLM_FLOATS
#undef TLLM_WORDS

}  // namespace tllm::TLLM_PATH
