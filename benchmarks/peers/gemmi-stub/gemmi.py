"""Stub of gemmi, which has no wheel for Python 3.15. OpenFold3's layers import but never use it."""

__version__ = "0.0.0"
