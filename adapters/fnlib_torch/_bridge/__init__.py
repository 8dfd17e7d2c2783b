"""Conversion between torch and JAX: tensors, devices, pytrees, autograd and tracing."""
