"""Evaluate a function in chunks, as fast as a memory budget allows."""

from fnlib.chunking._autochunk import Autochunked, autochunk
from fnlib.chunking._chunk import ChunkSizeTuner, chunk
from fnlib.chunking._frontend.axis_spec import Sum
from fnlib.chunking._planner.plan import Loop, Plan
from fnlib.chunking._shared_budget import share_budget
from fnlib.tuning import NothingFitsError

__all__ = [
    "Autochunked",
    "ChunkSizeTuner",
    "Loop",
    "NothingFitsError",
    "Plan",
    "Sum",
    "autochunk",
    "chunk",
    "share_budget",
]
