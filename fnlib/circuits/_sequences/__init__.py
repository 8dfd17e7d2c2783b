"""Hidden Markov models: circuits over sequences of any length."""

# Importing these modules registers the versions of the circuit functions for an `HMM`.
from fnlib.circuits._sequences import cell_queries, queries, training

__all__ = ["cell_queries", "queries", "training"]
