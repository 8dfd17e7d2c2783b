"""Structure learning and model search."""
