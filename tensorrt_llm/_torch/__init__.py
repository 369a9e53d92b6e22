"""The engine, on PyTorch."""
