// The arguments of out = x × weightᵀ + bias. linear.py and packed_linear.py in tensorrt_llm/_torch/kernels/cpu check
// and fill them.
#pragma once

#include "common/number_formats.h"

namespace tllm {

// All tensors are contiguous and of `dtype`. Products and sums are in float32.
struct LinearParams {
  const void* x;        // [tokens, in_features], sorted by expert.
  const void* weight;   // [experts, out_features, in_features]
  const void* bias;     // [experts, out_features], or null.
  const int64_t* ends;  // [experts]: where each one's tokens end. Null if there is one.
  void* out;            // [tokens, out_features]
  DType dtype;
  int64_t tokens;
  int64_t experts;
  int64_t in_features;   // A multiple of 16.
  int64_t out_features;  // At least 4.

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("weight", weight), f("bias", bias), f("out", out), f("dtype", dtype), f("tokens", tokens);
    f("ends", ends), f("experts", experts), f("in_features", in_features), f("out_features", out_features);
  }
};

// A matrix for each head. All tensors are contiguous and of `dtype`.
struct HeadLinearParams {
  const void* x;       // [tokens, heads, kept + in_features]
  const void* weight;  // [heads, out_features, in_features]
  void* out;           // [tokens, heads, kept + out_features]
  DType dtype;
  int64_t tokens, heads;
  int64_t kept;          // Each head's first channels, which are copied.
  int64_t in_features;   // A multiple of 16.
  int64_t out_features;  // A multiple of 4.

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("weight", weight), f("out", out), f("dtype", dtype), f("tokens", tokens), f("heads", heads);
    f("kept", kept), f("in_features", in_features), f("out_features", out_features);
  }
};

constexpr int kLinearTokens = 48;     // Tokens in one task; their floats should stay in the L2 cache.
constexpr int kLinearFeatures = 64;   // Output features in one task.
constexpr int kTokensAtOnce = 3;      // That meet a row of weights while it is in registers.
constexpr int kStreamFeatures = 512;  // The most in one task, for so few tokens.
// A long prompt goes in batches of this many blocks of tokens, so that its copy in floats stays small.
constexpr int64_t kBatchBlocks = 16;

enum class WeightElement : int64_t { kInt4, kE2m1, kInt8, kE4m3, kUint4, kUint5, kInt5, kInt6 };
enum class ScaleType : int64_t { kFloat32, kBfloat16, kFloat16, kE4m3, kE8m0, kInt8 };

constexpr int kTileRows = 32;                     // Output features in a tile of packed weights.
constexpr int kStepColumns = 8;                   // Input features in one step along it.
constexpr int kPackedTokens = 4 * kLinearTokens;  // The most in one task.
constexpr int kBlockColumns = 256;                // That share a row's block scales.

// A weight is ((code - zero point) * scale + offset) * factor. Each expert's rows are padded to whole tiles, and follow
// the last's.
struct PackedParams {
  const void* x;  // [tokens, in_features], sorted by expert.
  // 4 bits: [tiles, steps, kTileRows] words of a step's codes, the first in the lowest bits.
  // 5 and 6 bits: four such words for the low nibbles of 32 columns, and then one or two for their high bits.
  // 8 bits: [tiles, in_features, kTileRows].
  const uint8_t* codes;
  const void* scales;         // [tiles, groups, kTileRows]
  const int8_t* zero_points;  // The same, or null.
  const void* offsets;        // The same, of the scales' type, or null.
  const Fp16* block_scales;   // [tiles, blocks, 2, kTileRows]: on the scales and on the offsets. Or null.
  const float* factors;       // [tiles, kTileRows]
  const float* bias;          // The same, or null.
  const int64_t* ends;        // [experts]: where each one's tokens end. Null if there is one.
  void* out;                  // [tokens, out_features]
  DType dtype;                // Of x and out.
  WeightElement element;
  ScaleType scale_type;
  int64_t tokens;
  int64_t experts;
  int64_t in_features;  // A multiple of kStepColumns.
  int64_t group_size;   // Likewise. The last group may be short.
  int64_t out_features;
  int64_t rounds_inputs;  // If 1, the inputs may be rounded to int8.

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("codes", codes), f("scales", scales), f("zero_points", zero_points), f("factors", factors);
    f("bias", bias), f("ends", ends), f("out", out), f("dtype", dtype), f("element", element);
    f("scale_type", scale_type), f("tokens", tokens), f("experts", experts), f("in_features", in_features);
    f("group_size", group_size), f("out_features", out_features), f("offsets", offsets);
    f("block_scales", block_scales), f("rounds_inputs", rounds_inputs);
  }
};

// Rows of one packed matrix, as an embedding looks them up. x is int64 [tokens], and out is [tokens, in_features].
struct PackedRowsParams : PackedParams {
  double scale;

  template <class Function>
  void visit(Function&& f) {
    PackedParams::visit(f), f("scale", scale);
  }
};

constexpr int kLoraTokens = 12;  // In one task.

// out += x × down[slot]ᵀ × up[slot], with each token's own slot. reference/lora.py defines it.
struct LoraParams {
  const void* x;         // [tokens, in_features]
  void* out;             // [tokens, out_features]
  const int64_t* slots;  // [tokens], counted from 1. 0 is no adapter.
  const void* down;      // [num_slots, parts, max_rank, in_features rounded up to 16]
  const void* up;        // [num_slots, max_rank, out_features]
  const int64_t* ranks;  // [num_slots, parts]: multiples of 4. Rows beyond them are not read.
  const int64_t* ends;   // [parts]: where each one's output features end.
  DType dtype;
  int64_t tokens, num_slots, parts, max_rank, in_features, out_features;

  template <class Function>
  void visit(Function&& f) {
    f("x", x), f("out", out), f("slots", slots), f("down", down), f("up", up), f("ranks", ranks), f("ends", ends);
    f("dtype", dtype), f("tokens", tokens), f("num_slots", num_slots), f("parts", parts), f("max_rank", max_rank);
    f("in_features", in_features), f("out_features", out_features);
  }
};

// Some tokens of one expert, which one task takes.
struct TokenBlock {
  int64_t expert;
  int64_t first;
  int count;
};

}  // namespace tllm
