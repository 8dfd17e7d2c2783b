"""Kernels, one subpackage per operation. Callers import only the `api` module of each."""
