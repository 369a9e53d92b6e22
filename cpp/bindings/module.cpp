// tensorrt_llm._C: fills a kernel's parameter struct from a dict, in which addresses are integers.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "kernels/kernels.h"

namespace nb = nanobind;

namespace {

template <class Params>
void launch(const std::string& path, uintptr_t parallel_for, int64_t threads, const nb::dict& fields) {
  Params params;
  params.visit([&](const char* name, auto& field) {
    using Field = std::decay_t<decltype(field)>;
    if constexpr (std::is_pointer_v<Field>) {
      field = reinterpret_cast<Field>(nb::cast<uintptr_t>(fields[name]));
    } else if constexpr (std::is_floating_point_v<Field>) {
      field = nb::cast<double>(fields[name]);
    } else {
      field = static_cast<Field>(nb::cast<int64_t>(fields[name]));
    }
  });
  nb::gil_scoped_release released;
  tllm::run(tllm::kernels_for(path), {reinterpret_cast<tllm::ParallelFor>(parallel_for), threads}, params);
}

}  // namespace

NB_MODULE(_C, m) {
  m.def("compiled_paths", &tllm::compiled_paths);
  m.def("attention", &launch<tllm::AttentionParams>);
  m.def("linear", &launch<tllm::LinearParams>);
  m.def("packed_linear", &launch<tllm::PackedParams>);
}
