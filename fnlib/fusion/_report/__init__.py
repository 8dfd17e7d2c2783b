"""Descriptions of the kernels in a compiled XLA module."""
