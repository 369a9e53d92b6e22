"""Tensor parallelism. Rank 0 is the leader, and the other ranks are its followers."""
