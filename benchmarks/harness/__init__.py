"""Run implementations in separate processes, check that they agree and report their metrics."""

from benchmarks.harness.case import Case, Implementation, Options, Run

__all__ = ["Case", "Implementation", "Options", "Run"]
