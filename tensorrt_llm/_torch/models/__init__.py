"""Loads a transformers model, puts our modules in it and calibrates it."""
