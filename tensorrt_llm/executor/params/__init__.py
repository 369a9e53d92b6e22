"""Upstream's newer import paths."""
