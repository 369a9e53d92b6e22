"""Speculative decoding: where drafts come from, and how many pay. pyexecutor/step.py verifies them."""
