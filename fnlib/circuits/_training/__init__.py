"""Parameter learning by gradient descent and expectation maximization."""
