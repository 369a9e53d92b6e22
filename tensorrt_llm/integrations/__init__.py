"""The cache and the quantizers inside other engines."""
