find_package(Threads REQUIRED)
add_executable(kernel_host kernel_host.cpp)
target_link_libraries(kernel_host PRIVATE tllm_kernels Threads::Threads)
set_target_properties(kernel_host PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
