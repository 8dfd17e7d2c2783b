"""Rewrites of loops and reductions, and the choice among them."""
