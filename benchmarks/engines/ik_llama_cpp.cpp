// ik_llama.cpp, through its library, with the weights repacked for this CPU at load.
#include "engine.h"

namespace {

llama_model_params loading() {
  llama_model_params params = llama_model_default_params();
  params.repack_tensors = true, params.use_mmap = false;
  return params;
}

class Engine : public LlamaEngine {
 public:
  explicit Engine(char** arguments) : LlamaEngine(arguments, loading()) {
    params_.flash_attn = arguments[5] == std::string("flash");
    params_.abort_callback = [](void* skips) { return *static_cast<bool*>(skips); };
    params_.abort_callback_data = &skips_;
  }

 private:
  // Each prompt takes its cells, and its computation is cut short. The cache then holds zeros, which take as long.
  void fill(int batch, int tokens) override {
    skips_ = true;
    read(batch, tokens);
    skips_ = false;
    require(llama_get_kv_cache_used_cells(context_) == batch * tokens, "the cache is not full");
  }

  bool skips_ = false;
};

}  // namespace

int main(int, char** arguments) { Engine(arguments).obey(); }
