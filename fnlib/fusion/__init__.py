"""Rewrite loops and reductions for XLA, control fusion, and inspect the resulting kernels."""

from fnlib.fusion._fuse import fuse
from fnlib.fusion._report.findings import Finding, Problem
from fnlib.fusion._report.kernels import Kernel
from fnlib.fusion._report.report import Report, report
from fnlib.fusion._transposes import sink_transposes
from fnlib.jaxprs.boundary import boundary

__all__ = [
    "Finding",
    "Kernel",
    "Problem",
    "Report",
    "boundary",
    "fuse",
    "report",
    "sink_transposes",
]
