// The linear recurrence of one head of one sequence: the gated delta rule, or Mamba-2's.
//
// It goes token by token, on a float32 copy of the state that stays in the core's cache. That takes four operations
// for each element and token, a few percent of the layer's GEMMs, so a chunked form would gain little here.
#pragma once

#include "common/parallel.h"
#include "common/products.h"
#include "kernels/recurrent/params.h"

namespace tllm::TLLM_PATH {

class Scan {
 public:
  Scan(const ScanParams& p, const StateRow& s, int64_t head)
      : p_(p), s_(s), head_(head), keys_(whole_vectors(p.key_dim)), values_(whole_vectors(p.value_dim)) {
    const int64_t step_floats = 3 * keys_ + 2 * values_ + kLanes;
    state_ = task_scratch().take<float>(p.key_dim * values_ + kBatch * step_floats);
    for (int t = 0; t < kBatch; ++t) {
      float* x = state_ + p.key_dim * values_ + t * step_floats;
      steps_[t] = {x, x + keys_, x + 2 * keys_, x + 3 * keys_, x + 3 * keys_ + values_, x + 3 * keys_ + 2 * values_};
    }
    memset(steps_[0].q, 0, lesser<int64_t>(kBatch, s.new_tokens) * step_floats * sizeof(float));
  }

  void run() {
    load_state();
    for (int draft = 0; s_.past && draft < s_.accepted; ++draft) {
      for_waiting(draft, steps_[0], [](float* kept, float* x, int64_t n) { memcpy(x, kept, n * sizeof(float)); });
      advance(1);
    }
    const int certain = s_.new_tokens - s_.drafts;
    run_tokens(0, certain, false);
    store_state();
    run_tokens(certain, s_.new_tokens, true);
  }

 private:
  static constexpr int kBatch = 16;  // Tokens that pass over some columns of the state before the next columns.
  static constexpr int kVectors = 4;

  struct Step {
    float *q, *k, *decay, *v, *out, *strength;
  };

  uint8_t* slot() const { return p_.states + s_.slot * p_.slot_stride; }
  int64_t waiting_floats() const { return 2 * p_.key_dim + p_.value_dim + 1; }
  void* matrices() const { return slot() + p_.heads * p_.max_drafts * waiting_floats() * sizeof(float); }

  // The copy is [column tiles][key_dim][the tile's columns]. Calls f(vectors, first column, tile).
  template <class Function>
  TLLM_INLINE void for_tiles(Function f) const {
    for_chunks<kVectors, true>(static_cast<int>(values_ / kLanes), [&](auto vectors, int at) {
      f(vectors, at * kLanes, state_ + at * kLanes * p_.key_dim);
    });
  }

  // Calls f(the slot's elements, the copy's, how many) for all of the state, in the slot's order.
  template <class Function>
  TLLM_INLINE void for_state(Function f) const {
    with_dtype(p_.state_dtype, [&](auto type) {
      auto* row = static_cast<decltype(type)*>(matrices()) + head_ * p_.key_dim * p_.value_dim;
      for (int64_t i = 0; i < p_.key_dim; ++i, row += p_.value_dim) {
        for_tiles([&](auto vectors, int column, float* tile) {
          f(row + column, tile + i * vectors * kLanes, lesser<int64_t>(vectors * kLanes, p_.value_dim - column));
        });
      }
    });
  }

  void load_state() {
    if (s_.past == 0 || values_ != p_.value_dim) memset(state_, 0, p_.key_dim * values_ * sizeof(float));
    if (s_.past) for_state([](auto* stored, float* x, int64_t count) { widen(stored, count, x); });
  }

  void store_state() const {
    for_state([](auto* stored, const float* x, int64_t count) { narrow(x, count, stored); });
  }

  // Calls f(the slot's floats, the step's, how many) for what a draft leaves behind.
  template <class Function>
  void for_waiting(int draft, const Step& step, Function f) const {
    float* kept = reinterpret_cast<float*>(slot()) + (head_ * p_.max_drafts + draft) * waiting_floats();
    f(kept, step.k, p_.key_dim), f(kept + p_.key_dim, step.decay, p_.key_dim);
    f(kept + 2 * p_.key_dim, step.v, p_.value_dim), f(kept + 2 * p_.key_dim + p_.value_dim, step.strength, 1);
  }

  void run_tokens(int begin, int end, bool are_drafts) {
    for (int first = begin; first < end; first += kBatch) {
      const int count = lesser(kBatch, end - first);
      for (int t = 0; t < count; ++t) prepare(s_.token_start + first + t, steps_[t]);
      for (int t = 0; are_drafts && t < count; ++t) {
        for_waiting(first + t - begin, steps_[t],
                    [](float* kept, float* x, int64_t n) { memcpy(kept, x, n * sizeof(float)); });
      }
      advance(count);
      for (int t = 0; t < count; ++t) {
        const int64_t at = (s_.token_start + first + t) * p_.width + head_ * p_.value_dim;
        narrow(steps_[t].out, p_.value_dim, p_.dtype, p_.out, at);
      }
    }
  }

  void normalize(float* x, float scale) const {
    Floats squares = splat(0);
    for (int64_t i = 0; i < keys_; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
    widen(x, keys_, x, scale / sqrtf(sum(squares) + 1e-6f));
  }

  void prepare(int64_t token, const Step& step) const {
    const int64_t key_at = token * p_.qkv_stride + head_ / (p_.heads / p_.key_heads) * p_.key_dim;
    widen(p_.dtype, p_.q, key_at, p_.key_dim, step.q);
    widen(p_.dtype, p_.k, key_at, p_.key_dim, step.k);
    widen(p_.dtype, p_.v, token * p_.qkv_stride + head_ * p_.value_dim, p_.value_dim, step.v);
    widen(p_.dtype, p_.a, token * p_.a_stride + head_ * p_.decays, p_.decays, step.decay);
    for (int64_t i = 0; i < p_.decays; ++i) {
      const float x = step.decay[i] + p_.a_bias[head_ * p_.decays + i];
      const float size =
          clamp(x > 20 ? x : log1pf(expf(x)), static_cast<float>(p_.least_step), static_cast<float>(p_.largest_step));
      const float exponent = p_.rates[head_] * size;
      *step.strength = size, step.decay[i] = exponent < -40 ? 0 : expf(exponent);  // Subnormal products are slow.
    }
    for (int64_t i = p_.decays; i < p_.key_dim; ++i) step.decay[i] = step.decay[0];
    if (p_.b == nullptr) return;
    widen(p_.dtype, p_.b, token * p_.b_stride + head_, 1, step.strength);
    *step.strength = 1 / (1 + expf(-*step.strength));
    normalize(step.q, 1 / sqrtf(static_cast<float>(p_.key_dim))), normalize(step.k, 1);
  }

  void advance(int count) {
    for_tiles([&](auto vectors, int column, float* tile) {
      for (int t = 0; t < count; ++t) advance_tile<vectors>(steps_[t], column, tile);
    });
  }

  template <int kWidth>
  TLLM_INLINE void advance_tile(const Step step, int column, float* tile) const {
    const int64_t rows = p_.key_dim;
    Floats update[kWidth], out[kWidth];
    TLLM_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      update[v] = load(step.v + column + v * kLanes), out[v] = update[v] * splat(p_.skip ? p_.skip[head_] : 0);
    }
    if (p_.b) {  // The delta rule writes only what the decayed state does not yet recall for this key.
      for (int64_t i = 0; i < rows; ++i) {
        const Floats key = splat(-step.k[i] * step.decay[i]);
        TLLM_UNROLL
        for (int v = 0; v < kWidth; ++v) update[v] = fma(key, load(tile + (i * kWidth + v) * kLanes), update[v]);
      }
    }
    TLLM_UNROLL
    for (int v = 0; v < kWidth; ++v) update[v] = update[v] * splat(*step.strength);
    for (int64_t i = 0; i < rows; ++i) {
      const Floats query = splat(step.q[i]), key = splat(step.k[i]), decay = splat(step.decay[i]);
      TLLM_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        float* at = tile + (i * kWidth + v) * kLanes;
        const Floats x = fma(key, update[v], load(at) * decay);
        store(at, x);
        out[v] = fma(query, x, out[v]);
      }
    }
    TLLM_UNROLL
    for (int v = 0; v < kWidth; ++v) store(step.out + column + v * kLanes, out[v]);
  }

  const ScanParams& p_;
  const StateRow& s_;
  const int64_t head_, keys_, values_;  // The last two are sizes in whole vectors.
  float* state_;
  Step steps_[kBatch];
};

inline void scan(const ScanParams& p, const StateRow& s, int64_t head) { Scan(p, s, head).run(); }

}  // namespace tllm::TLLM_PATH
