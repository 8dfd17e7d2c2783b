import pytest


@pytest.fixture(autouse=True)
def disable_optimizations_by_default(request):
    if request.node.get_closest_marker("optimized") is None:
        request.getfixturevalue("disable_optimizations")
