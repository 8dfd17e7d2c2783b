"""Benchmarks against the peers. Each module that defines `create_cases` is a suite."""
