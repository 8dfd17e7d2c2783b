"""The SwiGLU unit: `silu(x @ gate_weight.T) * (x @ value_weight.T)`."""
