"""Checks tensors and launches the C++ kernels on them."""
