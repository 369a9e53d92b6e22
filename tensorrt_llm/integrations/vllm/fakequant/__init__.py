"""Serves in floats what a format would make of them, to judge it before it has kernels."""
