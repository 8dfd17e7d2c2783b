"""Bisect a function: trace it in this process, then compile and run it in a worker process."""
