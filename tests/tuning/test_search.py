import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnlib.tuning import NothingFitsError, search_size, size_ladder

SIZES = [1, 2, 4, 8, 16, 32, 64]


def run_search(times, **options):
    measured_sizes = []

    def seconds(size):
        measured_sizes.append(size)
        return times[SIZES.index(size)]

    return search_size(SIZES, seconds, **options).value, set(measured_sizes)


@pytest.mark.parametrize("start", range(7))
def test_search_finds_minimum_from_any_start(start):
    assert run_search([9, 5, 3, 2, 3, 5, 9], start=start)[0] == 8


def test_search_stops_at_slower_or_oversized_size():
    assert run_search([2, 1, 3, 0.1, 0.1, 0.1, 0.1]) == (2, {1, 2, 4})
    assert run_search([3, 2, 1, None, 0.1, 0.1, 0.1]) == (4, {1, 2, 4, 8})
    assert run_search([3, 2, None, None, None, None, None], start=4)[0] == 2
    with pytest.raises(NothingFitsError):
        run_search([None] * 7)


def test_search_after_timeout_stops_at_first_size_that_fits():
    assert run_search([9, 5, 3, None, None, 1, 1], start=4, timeout=-1) == (4, {4, 8, 16})


def test_search_applies_tie_and_patience():
    flat = [1, 1.01, 0.99, 1, 1, 1.02, 1]
    assert run_search(flat)[0] == 64
    assert run_search(flat, patience=2, tie=min) == (1, {1, 2, 4})


@settings(max_examples=50)
@given(st.integers(1, 10**6), st.integers(1, 10**6))
def test_size_ladder_is_logarithmic_and_bounded(length, maximum):
    sizes = size_ladder(length, maximum)
    assert sizes[0] == 1
    assert min(length, maximum) / 2 <= sizes[-1] <= min(length, maximum)
    assert sizes == sorted(set(sizes))
    assert len(sizes) <= length.bit_length() + 1


def test_search_resumes_descent_after_repeated_measurement():
    readings = {1: [9, 9, 9], 2: [7, 7, 7], 4: [11, 9, 9], 8: [10, 10, 10], 16: [20]}
    assert search_size(list(readings), lambda size: readings[size].pop(0), start=3).value == 2


def test_search_resumes_ascent_after_repeated_measurement():
    readings = {1: [10, 10, 10], 2: [10, 10, 10], 4: [10, 8, 8], 8: [6, 6], 16: [20]}
    assert search_size(list(readings), lambda size: readings[size].pop(0), patience=2).value == 8
