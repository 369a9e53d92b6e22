// llama.cpp, through its library.
#include <cstring>

#include "engine.h"

namespace {

constexpr int kReadTokens = 512;  // A longer cache repeats these. Its values do not change the time of a step.
using Bytes = std::vector<uint8_t>;

// Rewrites the saved state of sequence 0, alone in its context, for `tokens` cells in stream `stream` of `streams`.
class Stretcher {
 public:
  Stretcher(const Bytes& saved, int tokens, int stream, int streams) : in_(saved), tokens_(tokens) {
    copy<uint64_t>();  // A magic number, and the sequence that was saved.
    require(take<uint32_t>() == 1 && take<uint32_t>() == kReadTokens, kUnknown);
    at_ += 12 * kReadTokens;  // Each cell's position, its count of sequences, and the sequence.
    put<uint32_t>(streams);
    for (int each = 0; each < streams; ++each) {
      put<uint32_t>(each == stream ? tokens : 0);
      if (each == stream) stretch(stream);
    }
    require(at_ == in_.size(), kUnknown);
  }
  Bytes out;

 private:
  static constexpr const char* kUnknown = "this llama.cpp saves its state in another format than the one that we know";

  void stretch(int sequence) {
    for (int position = 0; position < tokens_; ++position) put(position), put(1), put(sequence);
    const uint32_t transposed = copy<uint32_t>(), layers = copy<uint32_t>();
    copy<uint64_t>();                                                // The sizes of the keys' and values' rotations.
    for (uint32_t i = 0; i < 2 * layers && at_ < in_.size(); ++i) {  // A latent has no values.
      copy<int32_t>();
      if (i < layers || !transposed) {
        repeat(copy<uint64_t>());
      } else {
        const uint32_t size = copy<uint32_t>();
        for (uint32_t channels = copy<uint32_t>(); channels > 0; --channels) repeat(size);
      }
    }
  }
  void repeat(size_t size) {
    require(at_ + size * kReadTokens <= in_.size(), kUnknown);
    for (int done = 0; done < tokens_; done += kReadTokens) {
      out.insert(out.end(), &in_[at_], &in_[at_] + size * std::min(kReadTokens, tokens_ - done));
    }
    at_ += size * kReadTokens;
  }
  template <class T>
  T take() {
    require(at_ + sizeof(T) <= in_.size(), kUnknown);
    T x;
    memcpy(&x, &in_[(at_ += sizeof x) - sizeof x], sizeof x);
    return x;
  }
  template <class T>
  T put(T x) {
    out.insert(out.end(), reinterpret_cast<uint8_t*>(&x), reinterpret_cast<uint8_t*>(&x + 1));
    return x;
  }
  template <class T>
  T copy() {
    return put(take<T>());
  }

  const Bytes& in_;
  size_t at_ = 0;
  int tokens_;
};

class Engine : public LlamaEngine {
 public:
  explicit Engine(char** arguments) : LlamaEngine(arguments, llama_model_default_params()) {
    params_.flash_attn_type =
        arguments[5] == std::string("flash") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  }

 private:
  void fill(int batch, int tokens) override {
    if (saved_.empty()) {
      prefill(kReadTokens);
      saved_.resize(llama_state_seq_get_size(context_, 0));
      llama_state_seq_get_data(context_, saved_.data(), saved_.size(), 0);
    }
    open(batch, tokens);
    for (int i = 0; i < batch; ++i) {
      const Bytes state = Stretcher(saved_, tokens, i, batch).out;
      require(llama_state_seq_set_data(context_, state.data(), state.size(), i) == state.size(), "a state is refused");
    }
  }

  Bytes saved_;
};

}  // namespace

int main(int, char** arguments) { Engine(arguments).obey(); }
