"""What `trtllm-bench` runs. Its flags and files are public, and its Python names are not."""
