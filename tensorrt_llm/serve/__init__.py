"""The OpenAI-compatible server behind `trtllm-serve`. Its routes are public, and its Python names are not."""
