include(CheckCXXSourceCompiles)

add_library(tllm_options INTERFACE)
target_include_directories(tllm_options INTERFACE ${PROJECT_SOURCE_DIR}/cpp ${CMAKE_CURRENT_BINARY_DIR})
if(NOT MSVC)
  # Fusing a product into a sum unasked would move the ties that the quantizers must round exactly.
  target_compile_options(tllm_options INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
endif()

add_library(tllm_kernels STATIC kernels.cpp gemm/linear.cpp gemm/packed.cpp nvfp4_kv/cpu/attention.cpp
                                indexer/indexer.cpp moe/moe.cpp recurrent/recurrent.cpp rows/rows.cpp
                                ../common/parallel.cpp)
target_link_libraries(tllm_kernels PUBLIC tllm_options)

# Compiles path.cpp for one instruction set, if the compiler and target allow it.
# tensorrt_llm/_torch/kernels/cpu/native.py says which CPUs can run each.
function(add_kernel_path name layer vnni gnu_flags msvc_flags)
  if(NOT name MATCHES "^(${TLLM_PATHS})$")
    return()
  endif()
  if(MSVC)
    set(flags ${msvc_flags})
  else()
    set(flags ${gnu_flags})
  endif()
  separate_arguments(flags)
  set(definitions TLLM_PATH=${name} TLLM_VNNI=${vnni})
  if(TLLM_EMULATE_X86 AND name MATCHES "avx512|vnni")
    set(flags -mavx2 -mfma -mf16c -Wno-psabi -include ${PROJECT_SOURCE_DIR}/cpp/tests/x86_emulation.h)
  endif()

  list(JOIN flags " " CMAKE_REQUIRED_FLAGS)
  list(TRANSFORM definitions PREPEND -D OUTPUT_VARIABLE CMAKE_REQUIRED_DEFINITIONS)
  set(CMAKE_REQUIRED_INCLUDES ${PROJECT_SOURCE_DIR}/cpp)
  check_cxx_source_compiles(
    "#include \"common/simd/${layer}.h\"
     using namespace tllm::${name};
     int main(int n, char**) { Words w = splat_word(n); return int(sum(dot_total(dot_keys(w, w, w)))); }"
    TLLM_CAN_BUILD_${name})
  if(NOT TLLM_CAN_BUILD_${name} AND NOT name STREQUAL portable)  # That one must build everywhere.
    return()
  endif()

  add_library(tllm_${name} OBJECT path.cpp)
  target_link_libraries(tllm_${name} PRIVATE tllm_options)
  target_compile_options(tllm_${name} PRIVATE ${flags})
  target_compile_definitions(tllm_${name} PRIVATE ${definitions} TLLM_PATH_NAME="${name}"
                                                  TLLM_SIMD_HEADER="common/simd/${layer}.h")
  target_sources(tllm_kernels PRIVATE $<TARGET_OBJECTS:tllm_${name}>)
  set(paths "${paths} F(${name})" PARENT_SCOPE)
endfunction()

set(avx2 "-mavx2 -mfma -mf16c")
set(avx512 "${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12's own AVX-512 headers set these off.
  string(APPEND avx512 " -Wno-uninitialized -Wno-maybe-uninitialized")
endif()
add_kernel_path(portable portable 0 "" "")
add_kernel_path(avx2 avx2 0 "${avx2}" /arch:AVX2)
add_kernel_path(avx2_vnni avx2 1 "${avx2} -mavxvnni" /arch:AVX2)
add_kernel_path(avx512 avx512 0 "${avx512}" /arch:AVX512)
add_kernel_path(avx512_vnni avx512 1 "${avx512} -mavx512vnni" /arch:AVX512)
add_kernel_path(neon neon 0 -march=armv8.2-a+dotprod "")
add_kernel_path(neon_i8mm neon 0 -march=armv8.2-a+dotprod+i8mm "")

message(STATUS "Kernel paths:${paths}")
file(CONFIGURE OUTPUT compiled_paths.h CONTENT "#define TLLM_FOR_EACH_PATH(F)@paths@\n" @ONLY)
