"""Run the tests and the benchmarks on a GPU, in one command."""
