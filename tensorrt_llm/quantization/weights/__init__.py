"""Quantized weights: their formats, their packed form, and how a matrix is rounded to one."""
