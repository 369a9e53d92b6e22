// What the engines in C++ share. __init__.py says what they answer.
#pragma once

#include <llama.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

inline void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Over llama.cpp's interface, which ik_llama.cpp has too. The arguments: TOKEN_FILE GGUF THREADS CACHE_TYPE flash|plain
class LlamaEngine {
 public:
  LlamaEngine(char** arguments, const llama_model_params& loading) : params_(llama_context_default_params()) {
    std::ifstream file(arguments[1]);
    text_.assign(std::istream_iterator<llama_token>(file), {});
    llama_backend_init();
    require(model_ = llama_model_load_from_file(arguments[2], loading), "cannot load the model");
    for (llama_token& token : text_) token %= vocab_size();
    const std::map<std::string, ggml_type> types{
        {"f16", GGML_TYPE_F16}, {"q8_0", GGML_TYPE_Q8_0}, {"q4_0", GGML_TYPE_Q4_0}};
    params_.n_threads = params_.n_threads_batch = std::stoi(arguments[3]);
    params_.type_k = params_.type_v = types.at(arguments[4]);
  }
  virtual ~LlamaEngine() = default;

  void obey() {
    prefill(8);
    std::cout << "ready" << std::endl;
    int number, tokens;
    for (std::string command; std::cin >> command >> number;) {
      if (command == "fill" || command == "read") {
        std::cin >> tokens;
        command == "fill" ? fill(number, tokens) : read(number, tokens);
        next_.assign(number, text_[tokens]), position_ = tokens;
        std::cout << 0 << std::endl;
      } else {
        std::cout << (command == "decode" ? decode(number) : prefill(number)) << std::endl;
      }
    }
  }

 protected:
  virtual void fill(int batch, int tokens) = 0;

  double prefill(int tokens) {
    open(1, tokens);
    const double started = now();
    read_prompt(0, tokens);
    best(-1);
    return now() - started;
  }

  void read(int batch, int tokens) {
    open(batch, tokens);
    for (int sequence = 0; sequence < batch; ++sequence) read_prompt(sequence, tokens);
  }

  void open(int batch, int tokens) {
    if (context_) llama_free(context_);
    params_.n_seq_max = batch, params_.n_ctx = batch * (tokens + kAnswerTokens);
    require(context_ = llama_init_from_model(model_, params_), "cannot make a context");
  }

  llama_context_params params_;
  llama_context* context_ = nullptr;

 private:
  static constexpr int kAnswerTokens = 256;

  int vocab_size() const { return llama_vocab_n_tokens(llama_model_get_vocab(model_)); }

  void read_prompt(int sequence, int tokens) {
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

  double decode(int steps) {
    step();
    const double started = now();
    for (int i = 0; i < steps; ++i) step();
    return (now() - started) / steps;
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
    return std::max_element(logits, logits + vocab_size()) - logits;
  }

  llama_model* model_ = nullptr;
  std::vector<llama_token> text_, next_;
  int position_ = 0;
};
