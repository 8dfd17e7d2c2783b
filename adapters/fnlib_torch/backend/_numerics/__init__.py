"""Keep XLA's floating-point results equal to eager torch's, up to rounding."""
