"""Quantized checkpoints as ModelOpt and compressed-tensors store them."""
