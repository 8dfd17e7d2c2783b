"""Node arithmetic: input families, layers and semirings."""
