# benchmarks/peers/llama_cpp.py builds this.
cmake_minimum_required(VERSION 3.26)
project(llama_cpp_engine C CXX)
set(BUILD_SHARED_LIBS OFF)
set(GGML_NATIVE ON)
add_subdirectory(${LLAMA_CPP_SOURCE} llama.cpp EXCLUDE_FROM_ALL)
add_executable(llama_cpp llama_cpp.cpp)
target_compile_features(llama_cpp PRIVATE cxx_std_17)
target_link_libraries(llama_cpp PRIVATE llama)
