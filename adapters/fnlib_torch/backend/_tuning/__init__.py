"""Choose between XLA and torch: for each operator, for each segment and for each graph."""
