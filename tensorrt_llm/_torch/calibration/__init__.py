"""Fits each layer's KV cache recipe to a model."""
