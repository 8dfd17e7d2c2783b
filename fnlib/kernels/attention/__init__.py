"""Multi-head attention with a bias that all rows share."""
