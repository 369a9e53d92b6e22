"""`make gpu-check`: testing and timing on a real GPU, also on a host without a network."""
