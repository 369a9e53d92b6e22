# The emulator is a stand-in for the driver's libcuda.so.1. tests/support/emulator.py builds it, and the kernels for it.
add_library(cuda SHARED driver.cpp fiber.cpp instructions.cpp launch.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(cuda PRIVATE ${PROJECT_SOURCE_DIR}/cpp)
target_include_directories(cuda SYSTEM PRIVATE ${TLLM_CUDA_INCLUDES})
target_compile_options(cuda PRIVATE -Wall -Wextra -fcf-protection=none)
target_link_libraries(cuda PRIVATE ${CMAKE_DL_LIBS})
