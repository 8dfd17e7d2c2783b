import pytest


@pytest.fixture(autouse=True)
def reset_backend(request, monkeypatch):
    """Start without compiled graphs, and run every segment in XLA unless a test enables timing."""
    import torch
    from fnlib_torch.backend._segment import get_segment

    if request.node.get_closest_marker("optimized") is None:
        request.getfixturevalue("disable_optimizations")
    monkeypatch.setenv("FNLIB_TUNE", "off")
    get_segment.cache_clear()
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
