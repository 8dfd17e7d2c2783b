import torch
from torch.utils._pytree import tree_leaves


def compile_with_fnlib(fn, dynamic=False, **options):
    return torch.compile(fn, backend="fnlib", fullgraph=True, dynamic=dynamic, options=options)


def run_with_gradients(fn, *args):
    """Return the tensors that `fn` returns, and the gradients of its arguments and parameters."""
    torch.manual_seed(1)
    results = [x for x in tree_leaves(fn(*args)) if isinstance(x, torch.Tensor)]
    sources = [*args, *getattr(fn, "parameters", tuple)()]
    leaves = [x for x in sources if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (roots := [x for x in results if x.requires_grad]):
        return results, ()
    cotangents = [torch.randn(x.shape).to(x) for x in roots]
    return results, torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True)


def assert_matches_eager(fn, *args, compiled=None, tolerance=1e-4):
    compiled = compile_with_fnlib(fn) if compiled is None else compiled
    actual, expected = run_with_gradients(compiled, *args), run_with_gradients(fn, *args)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return actual[0], expected[0]
