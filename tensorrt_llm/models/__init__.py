"""Upstream's import path for `QuantConfig`."""
