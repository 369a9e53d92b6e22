"""Guided decoding: holds an answer to a JSON schema, a regular expression or a grammar.

llguidance does the work. It is native code that a grammar can crash, stall or fill memory with, so only worker
processes load it. `guide`, `worker_pool` and `fork_server` run in the engine, and `protocol` on both sides. The rest
runs in the workers, and imports no torch.
"""
