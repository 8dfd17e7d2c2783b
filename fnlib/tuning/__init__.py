"""Select among equivalent programs by measurement, and cache the choice."""

from fnlib.jaxprs.digest import program_digest
from fnlib.tuning._cache import Choice, key_digest
from fnlib.tuning._memory import (
    default_budget,
    format_bytes,
    free_host_memory,
    free_memory,
    parse_budget,
    trim_heap,
    working_memory,
)
from fnlib.tuning._search import NothingFitsError, search_size, size_ladder
from fnlib.tuning._signatures import signature
from fnlib.tuning._timing import can_time, made_up, measure, outside_any_trace, timing_enabled
from fnlib.tuning._tuner import Tuner, default_tuner
from fnlib.tuning.platforms import Platform, current_platform, default_device

__all__ = [
    "Choice",
    "NothingFitsError",
    "Platform",
    "Tuner",
    "can_time",
    "current_platform",
    "default_budget",
    "default_device",
    "default_tuner",
    "format_bytes",
    "free_host_memory",
    "free_memory",
    "key_digest",
    "made_up",
    "measure",
    "outside_any_trace",
    "parse_budget",
    "program_digest",
    "search_size",
    "signature",
    "size_ladder",
    "timing_enabled",
    "trim_heap",
    "working_memory",
]
