# benchmarks/peers/llama_cpp.py and ik_llama_cpp.py build this, each with its own SOURCE and PROGRAMS.
cmake_minimum_required(VERSION 3.26)
project(llama_cpp_engine C CXX)
set(GGML_NATIVE ON)
add_subdirectory(${SOURCE} llama.cpp EXCLUDE_FROM_ALL)
foreach(program ${PROGRAMS})
  add_executable(${program} ${program}.cpp)
  target_compile_features(${program} PRIVATE cxx_std_17)
  target_link_libraries(${program} PRIVATE llama)
endforeach()

if(TARGET ik_llama_cpp)
  # Its attention takes minutes to compile for each head size, and the benchmark's models all have 64.
  file(GLOB other_heads ${SOURCE}/ggml/src/iqk/fa/*.cpp)
  list(FILTER other_heads EXCLUDE REGEX "_64_64")
  set_source_files_properties(${other_heads} TARGET_DIRECTORY ggml PROPERTIES HEADER_FILE_ONLY ON)
  target_link_options(ik_llama_cpp PRIVATE LINKER:--allow-shlib-undefined)
endif()
