"""`trtllm-serve disaggregated`: one front for servers that read prompts and servers that generate."""
