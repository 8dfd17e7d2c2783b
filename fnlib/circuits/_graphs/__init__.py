"""Region graphs: hierarchical partitions of the variables."""
