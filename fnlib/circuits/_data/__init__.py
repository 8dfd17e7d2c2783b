"""Conversion between user data and the encoded rows that circuits evaluate."""
