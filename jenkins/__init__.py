"""The pipeline's stages, and their runner. docs/development.md describes them."""
