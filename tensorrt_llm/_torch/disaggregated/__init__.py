"""Sends a prompt's KV cache from a context engine to a generation engine."""
