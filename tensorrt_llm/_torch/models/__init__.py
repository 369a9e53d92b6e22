"""A model's forward pass: as lowered blocks, or as transformers' own."""
