"""Compiles and launches the CUDA kernels. `runtime` needs only torch; the other modules need cuda-bindings."""
