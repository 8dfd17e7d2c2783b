"""Bisect an unmodified program by intercepting its XLA compilations."""
