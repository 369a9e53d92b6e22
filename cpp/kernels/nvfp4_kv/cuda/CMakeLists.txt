# Compiles every variant ahead of time with nvcc, as a check. The package compiles them with NVRTC at first use.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90-real 100a-real 103a-real 120a-real 121a-real)
endif()
enable_language(CUDA)

# The values of CacheFormat but float32, and the head sizes of tensorrt_llm/_torch/kernels/cuda/compiler.py.
foreach(format RANGE 1 5)
  foreach(dim 64 128 256 512)
    set(variant tllm_cuda_${format}_${dim})
    add_library(${variant} OBJECT kernels.cu)
    target_compile_features(${variant} PRIVATE cuda_std_17)
    target_include_directories(${variant} PRIVATE ${PROJECT_SOURCE_DIR}/cpp)
    target_compile_definitions(${variant} PRIVATE TLLM_FORMAT=${format} TLLM_DIM=${dim})
    target_compile_options(${variant} PRIVATE --fmad=false --Werror=all-warnings)
  endforeach()
endforeach()
