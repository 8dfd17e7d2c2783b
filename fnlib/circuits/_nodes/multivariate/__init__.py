"""The multivariate Gaussian input family: its conditionals, its M-step and its events."""
