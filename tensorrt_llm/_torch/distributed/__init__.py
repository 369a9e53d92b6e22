"""What passes between processes: the collectives of tensor parallelism, and pages between servers."""
