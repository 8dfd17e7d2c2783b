"""The triangle multiplicative update of AlphaFold."""
