from hypothesis import given
from hypothesis import strategies as st

from fnlib.bisector import Outcome
from fnlib.bisector._function.window_search import find_bad_window


def create_probe(first, last, probed_windows):
    def probe(window):
        probed_windows.append(window)
        return Outcome.BAD if first in window and last in window else Outcome.GOOD

    return probe


@given(st.integers(1, 5000), st.data())
def test_find_bad_window_returns_smallest_window_for_any_hints(total, data):
    first = data.draw(st.integers(0, total - 1))
    last = data.draw(st.integers(first, total - 1))
    hints = data.draw(st.lists(st.integers(0, total - 1), max_size=3))
    location = find_bad_window(total, create_probe(first, last, []), hints)
    assert location.window == range(first, last + 1)
    assert (location.last_good, location.first_bad) == (last, last + 1)


def test_find_bad_window_compiles_few_equations_given_correct_hint():
    probed_windows = []
    find_bad_window(5000, create_probe(3998, 4000, probed_windows), hints=[17, 4000])
    assert sum(map(len, probed_windows)) < 64


def test_find_bad_window_returns_no_window_for_flaky_probe():
    outcomes = iter([Outcome.BAD])
    location = find_bad_window(4, lambda window: next(outcomes, Outcome.GOOD))
    assert location.window is None
    assert "flaky" in location.inconclusive_reason
