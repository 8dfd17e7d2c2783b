"""Split a traced program into chunk loops that fit a memory budget."""
