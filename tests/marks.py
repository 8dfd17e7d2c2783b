"""Marks for parametrized tests whose cases each compile for several seconds."""

import pytest


def mark_slow_except(values, *quick_indices):
    """Return `values` as parameters, of which only those at `quick_indices` run in `make test`."""
    return [
        pytest.param(value, marks=() if index in quick_indices else pytest.mark.slow)
        for index, value in enumerate(values)
    ]
