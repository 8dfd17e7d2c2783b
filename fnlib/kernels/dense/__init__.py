"""Contractions, layer normalization and transposes, from which other kernels are built."""
