"""The modules that take the place of a transformers model's own."""
