"""The circuit model: layer graph, fold plan, parameters, forward pass and flow pass."""
