// A libcuda that runs kernels in the emulator, with the entry points and the checks that the launcher depends on.
//
// Device 0 is an sm_90 and device 1 an sm_120. Their memory is the host's, and a module's image is the path of a shared
// library built from the kernels' source.
#include <cuda.h>
#include <dlfcn.h>
#include <link.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <utility>

#include "tests/emulator/launch.h"

namespace {

constexpr int kCapabilities[] = {90, 120};
constexpr int kDriverVersion = 12020;  // Older than any NVRTC that the package allows.
constexpr int kMultiprocessors = 2;
constexpr int kDefaultSharedBytes = 48 << 10, kMostSharedBytes = 99 << 10;

struct Function {
  std::string name;
  void (*kernel)(const void*);
  const int* launch_bounds;
  CUcontext context;
  int shared_limit = kDefaultSharedBytes;
};

thread_local std::vector<CUcontext> contexts;
std::string counted_kernel;
emulator::Traffic traffic;

CUresult fail(CUresult result, const char* why) {
  std::fprintf(stderr, "CUDA emulator: %s\n", why);
  return result;
}

CUresult init(unsigned) { return CUDA_SUCCESS; }

CUresult driver_version(int* version) {
  *version = kDriverVersion;
  return CUDA_SUCCESS;
}

CUresult error_name(CUresult result, const char** name) {
  *name = result == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : "CUDA_ERROR_UNKNOWN";
  return CUDA_SUCCESS;
}

CUresult device_get(CUdevice* device, int index) {
  *device = index;
  return index == 0 || index == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult device_name(char* name, int size, CUdevice device) {
  std::snprintf(name, size, "Emulated sm_%d", kCapabilities[device]);
  return CUDA_SUCCESS;
}

CUresult device_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? kCapabilities[device] / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? kCapabilities[device] % 10
           : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT     ? kMultiprocessors
                                                                       : -1;
  return *value < 0 ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult retain_context(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(const_cast<int*>(kCapabilities + device));
  return CUDA_SUCCESS;
}

CUresult push_context(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult pop_context(CUcontext* context) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult load_module(void** module, const char* path) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (std::strstr(path, "\n.version ")) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;  // It is PTX, and no path.
  *module = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  return *module ? CUDA_SUCCESS : fail(CUDA_ERROR_INVALID_IMAGE, dlerror());
}

CUresult get_function(Function** function, void* module, const char* name) {
  void *kernel = dlsym(module, name), *bounds = dlsym(module, (std::string(name) + "_launch_bounds").c_str());
  if (kernel == nullptr || contexts.empty()) return CUDA_ERROR_NOT_FOUND;
  *function =
      new Function{name, reinterpret_cast<void (*)(const void*)>(kernel), static_cast<int*>(bounds), contexts.back()};
  return CUDA_SUCCESS;
}

CUresult get_global(void** address, size_t* bytes, void* module, const char* name) {
  Dl_info info;
  ElfW(Sym) * symbol;
  if (!(*address = dlsym(module, name))) return CUDA_ERROR_NOT_FOUND;
  dladdr1(*address, &info, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT);
  *bytes = symbol->st_size;
  return CUDA_SUCCESS;
}

CUresult copy_to_host(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  return CUDA_SUCCESS;
}

CUresult set_attribute(Function* function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  function->shared_limit = value;
  return value <= kMostSharedBytes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult occupancy(int* blocks, Function* function, int, size_t) {
  *blocks = function->launch_bounds[1];
  return CUDA_SUCCESS;
}

CUresult launch_kernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                       unsigned threads_z, unsigned shared_bytes, CUstream, void** params, void**) {
  if (contexts.empty() || contexts.back() != function->context) return CUDA_ERROR_INVALID_CONTEXT;
  if (y * z * threads_y * threads_z != 1 || threads % emulator::kLanes) return CUDA_ERROR_NOT_SUPPORTED;
  if (x == 0 || int(threads) > function->launch_bounds[0] || int(shared_bytes) > function->shared_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const char* error = emulator::run({function->kernel, params[0], int(x), int(threads), int(shared_bytes),
                                     function->name == counted_kernel ? &traffic : nullptr});
  return error ? fail(CUDA_ERROR_LAUNCH_FAILED, (function->name + ": " + error).c_str()) : CUDA_SUCCESS;
}

template <class Function>
void* address(Function* function) {
  return reinterpret_cast<void*>(function);
}

const std::map<std::string, void*> kEntryPoints = {
    {"cuInit", address(init)},
    {"cuDriverGetVersion", address(driver_version)},
    {"cuGetErrorName", address(error_name)},
    {"cuDeviceGet", address(device_get)},
    {"cuDeviceGetName", address(device_name)},
    {"cuDeviceGetAttribute", address(device_attribute)},
    {"cuDevicePrimaryCtxRetain", address(retain_context)},
    {"cuCtxPushCurrent", address(push_context)},
    {"cuCtxPopCurrent", address(pop_context)},
    {"cuModuleLoadData", address(load_module)},
    {"cuModuleGetFunction", address(get_function)},
    {"cuModuleGetGlobal", address(get_global)},
    {"cuMemcpyDtoH", address(copy_to_host)},
    {"cuFuncSetAttribute", address(set_attribute)},
    {"cuOccupancyMaxActiveBlocksPerMultiprocessor", address(occupancy)},
    {"cuLaunchKernel", address(launch_kernel)},
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  const auto found = kEntryPoints.find(name);
  *function = found == kEntryPoints.end() ? nullptr : found->second;
  // cuda-bindings 12.8 asks for this function itself, and then uses the answer.
  if (std::string(name) == "cuGetProcAddress") *function = reinterpret_cast<void*>(&cuGetProcAddress_v2);
  return CUDA_SUCCESS;
}

// Returns what was counted so far, and from now on counts that kernel's traffic.
emulator::Traffic count_traffic(const char* kernel) {
  counted_kernel = kernel;
  return std::exchange(traffic, {});
}
}
#pragma GCC visibility pop
