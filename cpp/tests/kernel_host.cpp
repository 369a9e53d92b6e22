// Runs kernel calls that arrive on standard input, so that the Python tests can check builds that Python cannot load:
// for another CPU, or under sanitizers. tests/support/kernel_host.py is the other end.
//
// A call is a line "KERNEL PATH THREADS FIELDS", then for each field a line "NAME number VALUE", or a line "NAME in|out
// BYTES" and the bytes. The reply is a line "ok" and the bytes of each `out` field, or an error line.
#include <iostream>
#include <map>
#include <thread>

#include "kernels/kernels.h"

namespace {

struct Field {
  double number = 0;
  std::vector<char> bytes;  // Exactly the tensor's, so that a sanitizer sees any access beyond it.
};

int32_t parallel_for(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
  std::vector<std::thread> threads;
  for (int64_t i = begin; i < end; ++i) threads.emplace_back(body, i, i + 1, context);
  for (std::thread& thread : threads) thread.join();
  return 0;
}

template <class Params>
void launch(Params params, const std::string& path, int64_t threads, std::map<std::string, Field>& fields) {
  params.visit([&](const char* name, auto& target) {
    using Target = std::decay_t<decltype(target)>;
    Field& field = fields.at(name);
    if constexpr (std::is_pointer_v<Target>) {
      target = field.bytes.empty() ? nullptr : reinterpret_cast<Target>(field.bytes.data());
    } else if constexpr (std::is_floating_point_v<Target>) {
      target = field.number;
    } else {
      target = static_cast<Target>(static_cast<int64_t>(field.number));
    }
  });
  tllm::run(tllm::kernels_for(path), {parallel_for, threads}, params);
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  std::string kernel, path;
  for (int64_t threads, count; std::cin >> kernel >> path >> threads >> count;) {
    std::map<std::string, Field> fields;
    std::vector<const Field*> outputs;
    for (std::string name, kind; count-- > 0 && std::cin >> name >> kind;) {
      Field& field = fields[name];
      (std::cin >> field.number).ignore();
      if (kind == "number") continue;
      field.bytes.resize(static_cast<size_t>(field.number));
      std::cin.read(field.bytes.data(), field.bytes.size());
      if (kind == "out") outputs.push_back(&field);
    }
    try {
      tllm::with_params(kernel, [&](auto params) { launch(params, path, threads, fields); });
      std::cout << "ok\n";
      for (const Field* field : outputs) std::cout.write(field->bytes.data(), field->bytes.size());
    } catch (const std::invalid_argument& error) {
      std::cout << error.what() << "\n";
    }
    std::cout.flush();
  }
}
