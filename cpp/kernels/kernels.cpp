#include "kernels/kernels.h"

#include "compiled_paths.h"

namespace tllm {

#define TLLM_DECLARE(path)       \
  namespace path {               \
  extern const Kernels kKernels; \
  }
TLLM_FOR_EACH_PATH(TLLM_DECLARE)

namespace {
#define TLLM_ADDRESS(path) &path::kKernels,
const Kernels* const kPaths[] = {TLLM_FOR_EACH_PATH(TLLM_ADDRESS)};
}  // namespace

std::vector<std::string> compiled_paths() {
  std::vector<std::string> names;
  for (const Kernels* kernels : kPaths) names.emplace_back(kernels->name);
  return names;
}

const Kernels& kernels_for(const std::string& path) {
  for (const Kernels* kernels : kPaths) {
    if (path == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this build has no kernel path named " + path);
}

}  // namespace tllm
