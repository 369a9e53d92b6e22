"""`trtllm-serve` and `trtllm-bench`: argument parsing only. What is slow to import waits until it is needed."""
