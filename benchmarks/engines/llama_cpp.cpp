// llama.cpp, through its library. __init__.py says what it answers.
//
// llama_cpp TOKEN_FILE GGUF THREADS CACHE_TYPE flash|plain
#include <llama.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int kReadTokens = 512;  // A longer cache repeats these. Its values do not change the time of a step.
constexpr int kAnswerTokens = 256;
using Bytes = std::vector<uint8_t>;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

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

class Engine {
 public:
  explicit Engine(char** arguments) : params_(llama_context_default_params()) {
    std::ifstream file(arguments[1]);
    text_.assign(std::istream_iterator<llama_token>(file), {});
    llama_backend_init();
    require(model_ = llama_model_load_from_file(arguments[2], llama_model_default_params()), "cannot load the model");
    for (llama_token& token : text_) token %= llama_vocab_n_tokens(llama_model_get_vocab(model_));
    const std::map<std::string, ggml_type> types{
        {"f16", GGML_TYPE_F16}, {"q8_0", GGML_TYPE_Q8_0}, {"q4_0", GGML_TYPE_Q4_0}};
    params_.n_threads = params_.n_threads_batch = std::stoi(arguments[3]);
    params_.type_k = params_.type_v = types.at(arguments[4]);
    params_.flash_attn_type =
        arguments[5] == std::string("flash") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    prefill(8);
  }

  double prefill(int tokens) {
    open(1, tokens);
    const double started = now();
    for (int done = 0, count; done < tokens; done += count) {
      count = std::min<int>(params_.n_batch, tokens - done);
      require(llama_decode(context_, llama_batch_get_one(&text_[done], count)) == 0, "a prompt has failed");
    }
    best(-1);
    return now() - started;
  }

  double fill(int batch, int tokens) {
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
    next_.assign(batch, text_[tokens]), position_ = tokens;
    return 0;
  }

  // `fill`, for a hybrid, whose saved state has another form: each sequence reads its prompt.
  double read(int batch, int tokens) {
    open(batch, tokens);
    for (int sequence = 0; sequence < batch; ++sequence) {
      for (int done = 0; done < tokens;) {
        llama_batch chunk = llama_batch_init(params_.n_batch, 0, 1);
        for (int& i = chunk.n_tokens; i < static_cast<int>(params_.n_batch) && done < tokens; ++i, ++done) {
          chunk.token[i] = text_[done], chunk.pos[i] = done, chunk.logits[i] = done + 1 == tokens;
          chunk.n_seq_id[i] = 1, chunk.seq_id[i][0] = sequence;
        }
        require(llama_decode(context_, chunk) == 0, "a prompt has failed");
        llama_batch_free(chunk);
      }
    }
    next_.assign(batch, text_[tokens]), position_ = tokens;
    return 0;
  }

  double decode(int steps) {
    step();
    const double started = now();
    for (int i = 0; i < steps; ++i) step();
    return (now() - started) / steps;
  }

 private:
  void open(int batch, int tokens) {
    llama_free(context_);
    params_.n_seq_max = batch, params_.n_ctx = batch * (tokens + kAnswerTokens);
    require(context_ = llama_init_from_model(model_, params_), "cannot make a context");
  }

  void step() {
    llama_batch batch = llama_batch_init(next_.size(), 0, 1);
    for (int& i = batch.n_tokens; i < static_cast<int>(next_.size()); ++i) {
      batch.token[i] = next_[i], batch.pos[i] = position_, batch.logits[i] = true;
      batch.n_seq_id[i] = 1, batch.seq_id[i][0] = i;
    }
    require(llama_decode(context_, batch) == 0, "a step has failed; use fewer rounds");
    llama_batch_free(batch);
    for (size_t i = 0; i < next_.size(); ++i) next_[i] = best(i);
    ++position_;
  }

  llama_token best(int row) {
    const float* logits = llama_get_logits_ith(context_, row);
    return std::max_element(logits, logits + llama_vocab_n_tokens(llama_model_get_vocab(model_))) - logits;
  }

  llama_context_params params_;
  llama_model* model_ = nullptr;
  llama_context* context_ = nullptr;
  std::vector<llama_token> text_, next_;
  Bytes saved_;
  int position_ = 0;
};

}  // namespace

int main(int, char** arguments) {
  Engine engine(arguments);
  std::cout << "ready" << std::endl;
  int number, tokens;
  for (std::string command; std::cin >> command >> number;) {
    if (command == "fill" || command == "read") std::cin >> tokens;
    std::cout << (command == "fill"     ? engine.fill(number, tokens)
                  : command == "read"   ? engine.read(number, tokens)
                  : command == "decode" ? engine.decode(number)
                                        : engine.prefill(number))
              << std::endl;
  }
}
