// tensorrt_llm._C: fills kernels' parameter structs from dicts, in which addresses are integers, and runs them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <memory>

#include "kernels/kernels.h"

namespace nb = nanobind;

namespace {

template <class Field>
Field from_integer(int64_t value) {
  if constexpr (std::is_pointer_v<Field>) {
    return reinterpret_cast<Field>(static_cast<uintptr_t>(value));
  } else {
    return static_cast<Field>(value);
  }
}

// Launches that run one after another, with one release of the GIL. Only one thread may run it at a time.
class Program {
 public:
  // `per_sequence` has the sizes that grow with the batch, each with its value for one sequence.
  void add(const std::string& kernel, const nb::dict& fields, const nb::dict& per_sequence) {
    tllm::with_params(kernel, [&](auto blank) {
      auto params = std::make_shared<decltype(blank)>(blank);
      params->visit([&](const char* name, auto& field) {
        using Field = std::decay_t<decltype(field)>;
        if constexpr (std::is_floating_point_v<Field>) {
          field = nb::cast<double>(fields[name]);
        } else if (per_sequence.size() > 0 && per_sequence.contains(name)) {
          if constexpr (std::is_same_v<Field, int64_t>) {
            sizes_.emplace_back(&field, nb::cast<int64_t>(per_sequence[name]));
          }
        } else {
          field = from_integer<Field>(nb::cast<int64_t>(fields[name]));
        }
      });
      launches_.push_back([params](auto& kernels, auto& threads) { tllm::run(kernels, threads, *params); });
    });
  }

  void run(const std::string& path, uintptr_t parallel_for, int64_t threads, int64_t sequences) {
    const tllm::Kernels& kernels = tllm::kernels_for(path);
    for (const auto& [field, each] : sizes_) *field = each * sequences;
    nb::gil_scoped_release released;
    for (const auto& launch : launches_) launch(kernels, {reinterpret_cast<tllm::ParallelFor>(parallel_for), threads});
  }

 private:
  std::vector<std::function<void(const tllm::Kernels&, const tllm::Threads&)>> launches_;
  std::vector<std::pair<int64_t*, int64_t>> sizes_;
};

}  // namespace

NB_MODULE(_C, m) {
  nb::set_leak_warnings(false);  // An engine that is never shut down keeps its programs to the end.
  m.def("compiled_paths", &tllm::compiled_paths);
  nb::class_<Program>(m, "Program").def(nb::init<>()).def("add", &Program::add).def("run", &Program::run);
}
