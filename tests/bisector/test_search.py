import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnlib.bisector import Answer, Outcome, confirm, search

GOOD, BAD, SKIP = Outcome


def run_search(get_outcome, total, **options):
    probed_limits = []

    def probe(limit):
        probed_limits.append(total if limit is None else limit)
        return Answer(get_outcome(probed_limits[-1]), total)

    boundary = search(probe, **options)
    assert len(probed_limits) == len(set(probed_limits))
    return boundary, probed_limits


@pytest.mark.parametrize("total", range(1, 8))
def test_search_finds_boundary_of_every_outcome_pattern(total):
    for pattern in itertools.product(Outcome, repeat=total + 1):
        boundary, probed_limits = run_search(pattern.__getitem__, total)
        good_limits = [limit for limit, outcome in enumerate(pattern) if outcome is GOOD]
        bad_limits = [limit for limit, outcome in enumerate(pattern) if outcome is BAD]
        good, bad = boundary.last_good, boundary.first_bad
        assert probed_limits[:2] in ([total], [total, 0])
        if not good_limits or not bad_limits or max(good_limits) < min(bad_limits):
            assert (good, bad) == (max(good_limits, default=None), min(bad_limits, default=None))
        assert good is None or pattern[good] is GOOD
        assert bad is None or pattern[bad] is BAD
        between = pattern[0 if good is None else good + 1 : bad]
        assert set(between) <= {SKIP}
        assert boundary.exact == (good is not None and bad is not None and not between)
        if pattern[0] is GOOD and pattern[-1] is BAD:
            assert good < bad
        if SKIP not in pattern:
            assert len(probed_limits) <= math.ceil(math.log2(total)) + 2


@given(st.integers(1, 10**9), st.data())
def test_search_needs_logarithmically_many_probes(total, data):
    first_bad = data.draw(st.integers(1, total))
    boundary, probed_limits = run_search(lambda n: BAD if n >= first_bad else GOOD, total)
    assert (boundary.last_good, boundary.first_bad) == (first_bad - 1, first_bad)
    assert len(probed_limits) <= math.log2(total) + 3


def test_search_does_not_scan_long_range_of_skips():
    boundary, probed_limits = run_search(
        lambda n: SKIP if 100 < n < 9000 else BAD if n >= 9500 else GOOD, 10_000
    )
    assert boundary.first_bad == 9500
    assert len(probed_limits) < 30


def test_search_returns_range_after_max_skips():
    boundary, probed_limits = run_search(
        lambda n: GOOD if n < 10 else SKIP if n < 10**6 else BAD, 10**6, max_skips=5
    )
    assert boundary.last_good < 10
    assert (boundary.first_bad, boundary.exact, len(probed_limits)) == (10**6, False, 8)


def test_search_uses_larger_total_when_bad_run_exits_early():
    boundary = search(lambda n: Answer(BAD, 3) if n is None or n >= 40 else Answer(GOOD, 100))
    assert (boundary.first_bad, boundary.total) == (40, 100)


def test_confirm_returns_flaky_limit():
    boundary, _ = run_search(lambda n: BAD if n >= 5 else GOOD, 9)
    assert confirm(lambda n: Answer(BAD if n >= 5 else GOOD), boundary) == ()
    assert confirm(lambda n: Answer(GOOD), boundary) == (5,)
