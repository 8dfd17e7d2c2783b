"""Derivatives, transforms and compilation of `to_torch(fn)`, compared with plain torch."""

import collections

import jax
import jax.numpy as jnp
import pytest
import torch
from fnlib_torch import to_torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("disable_optimizations")

Pair = collections.namedtuple("Pair", "left right")


def apply_layer(xp, x, w):
    y = xp.tanh(x @ w)
    return y * y, (x * x).sum(), y.argmax()


jax_layer = to_torch(lambda x, w: apply_layer(jnp, x, w))


def torch_layer(x, w):
    return apply_layer(torch, x, w)


def create_loss(fn):
    def loss(x, w):
        first, second, _ = fn(x, w)
        return first.sum() * second

    return loss


def create_inputs(device, rows=2, dtype=torch.float64):
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, 3), (3, 4)
    values = (torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes)
    return tuple(x.to(device).requires_grad_() for x in values)


@pytest.fixture
def reset_dynamo():
    torch.compiler.reset()


def test_function_passes_gradcheck_and_gradgradcheck(device):
    arguments = {"func": jax_layer, "inputs": create_inputs(device), "check_batched_grad": True}
    assert torch.autograd.gradcheck(**arguments, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(**arguments, check_fwd_over_rev=True)


def test_complex_gradients_follow_torch_convention(device):
    fn = to_torch(lambda z: (z * z.conj() * z, jnp.abs(z)))
    z = torch.tensor([1 + 2j, -0.5j], dtype=torch.complex128, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(fn, z)
    assert torch.autograd.gradgradcheck(fn, z)


def test_backward_accepts_broadcast_gradient(device):
    x, w = create_inputs(device)
    jax_layer(x, w.detach())[0].sum().backward()
    assert_close(x.grad, torch.autograd.grad(torch_layer(x, w)[0].sum(), x)[0])
    assert w.grad is None


def test_unused_result_does_not_make_gradient_nan():
    fn = to_torch(lambda x: ((2 * x).sum(), jnp.linalg.norm(x)))
    x = torch.zeros(2, requires_grad=True)
    fn(x)[0].backward()
    assert x.grad.tolist() == torch.func.grad(lambda x: fn(x)[0])(x).tolist() == [2, 2]


@pytest.mark.usefixtures("reset_dynamo")
def test_dynamic_graph_does_not_reuse_sizes_of_first_call():
    def compiled(fn):
        return torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=True)

    counted = to_torch(lambda x: (x.sum(), x.shape[0]))
    mean = compiled(lambda x: torch.div(*counted(x)))
    assert [mean(torch.ones(n)).item() for n in (4, 8)] == [1, 1]
    branching = compiled(to_torch(lambda x: x[:1] if x.shape[0] == 3 else x))
    assert len(branching(torch.ones(4))) == 4
    with pytest.raises(RuntimeError, match="dynamic=False"):
        branching(torch.ones(3))


def test_only_inexact_results_in_grad_mode_require_grad(device):
    assert [y.requires_grad for y in jax_layer(*create_inputs(device))] == [True, True, False]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not jax_layer(*create_inputs(device))[0].requires_grad


def test_backward_raises_after_input_is_modified(device):
    x, w = create_inputs(device)
    edited = x * 1
    total = jax_layer(edited, w)[0].sum()
    edited += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_gradient_is_correct_after_result_is_modified(device):
    x = torch.ones(3, device=device, requires_grad=True)
    to_torch(jnp.exp)(x).mul_(5).sum().backward()
    assert_close(x.grad, 5 * x.exp())


def test_backward_recomputes_nothing_and_copies_no_input():
    calls, saved = [], []

    @jax.custom_jvp
    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return x

    counted.defjvp(lambda primals, tangents: (counted(*primals), *tangents))
    x, w = create_inputs("cpu")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = to_torch(lambda x, w: jnp.sin(counted(x @ w)))(x, w)
    for _ in range(2):
        y.sum().backward(retain_graph=True)
    assert len(calls) == 1
    assert [tuple(t.shape) for t in saved] == [(2, 3), (3, 4), (2, 4)]


def test_residuals_may_be_keys_masks_and_constants(device):
    scale = jnp.arange(3.0)

    @jax.checkpoint
    def noisy(x, key):
        return jnp.where(x > 0, x, 0) * scale * jax.random.uniform(key, x.shape)

    x = torch.ones(3, device=device, requires_grad=True)
    y = to_torch(lambda x, key: noisy(x, jax.random.fold_in(key, 1)))(x, jax.random.key(0))
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("reentrant", [False, True])
def test_function_supports_activation_checkpointing(reentrant, device):
    x, w = create_inputs(device)
    checkpoint(create_loss(jax_layer), x, w, use_reentrant=reentrant).backward()
    assert_close((x.grad, w.grad), torch.autograd.grad(create_loss(torch_layer)(x, w), (x, w)))


TRANSFORMS = {
    "grad": lambda f, x, w: torch.func.grad(create_loss(f), (0, 1))(x, w),
    "vjp": lambda f, x, w: torch.func.vjp(create_loss(f), x, w)[1](x.new_ones(())),
    "vmap": lambda f, x, w: torch.vmap(f, (1, None), out_dims=0)(x.t(), w),
    "vmap of vmap": lambda f, x, w: torch.vmap(torch.vmap(f, (0, None)), (None, 2))(
        x, torch.stack([w, -w], 2)
    ),
    "per-example gradients": lambda f, x, w: torch.vmap(
        torch.func.grad(create_loss(f), 1), (0, None)
    )(x, w),
    "backward of vmap": lambda f, x, w: torch.autograd.grad(
        torch.vmap(create_loss(f), (0, None))(x, w).sum(), w
    ),
    "hessian": lambda f, x, w: torch.func.hessian(create_loss(f))(x, w),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_transform_matches_torch(name, device):
    assert_close(*(TRANSFORMS[name](f, *create_inputs(device)) for f in (jax_layer, torch_layer)))


def test_forward_mode_works_under_no_grad(device):
    x, w = create_inputs(device)
    with torch.no_grad(), forward_ad.dual_level():
        duals = (f(forward_ad.make_dual(x, x * 2), w)[0] for f in (jax_layer, torch_layer))
        assert_close(*(forward_ad.unpack_dual(dual).tangent for dual in duals))


def test_operator_passes_opcheck_and_make_fx(device):
    graph = make_fx(lambda x, w: jax_layer(x, w))(*create_inputs(device))
    (node,) = graph.graph.find_nodes(op="call_function", target=torch.ops.fnlib.call.default)
    torch.library.opcheck(node.target, (list(create_inputs(device)), *node.args[1:]))
    assert_close(graph(*create_inputs(device, rows=5)), torch_layer(*create_inputs(device, rows=5)))


def test_meta_tensors_give_result_shapes():
    results = jax_layer(*create_inputs("meta"))
    assert [(y.shape, y.is_meta) for y in results] == [((2, 4), True), ((), True), ((), True)]


@pytest.mark.usefixtures("reset_dynamo")
def test_dynamic_graph_compiles_once_for_all_sizes(device):
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(create_loss(jax_layer), backend=backend, fullgraph=True, dynamic=True)
    for rows in (2, 5, 7):
        x, w = create_inputs(device, rows)
        results = [loss(x, w) for loss in (compiled, create_loss(torch_layer))]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result, (x, w)) for result in results))
    assert backend.frame_count == 1


@pytest.mark.usefixtures("reset_dynamo")
def test_graph_specializes_only_sizes_that_jax_requires():
    w = jnp.ones((3, 2))
    fn = to_torch(lambda x, none, times: {"y": Pair(jnp.tile((x.left @ w).ravel(), times), none)})
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x: fn(Pair(x, "text"), None, times=2), backend=backend, fullgraph=True, dynamic=True
    )
    for rows in (4, 5):
        pair = compiled(torch.ones(rows, 3))["y"]
        assert (pair.left.tolist(), pair.right) == ([3] * rows * 4, None)
    assert backend.frame_count == 1

    count = to_torch(jnp.arange)
    shifted = torch.compile(lambda x: x + count(2), backend="aot_eager", fullgraph=True)
    assert shifted(torch.ones(2)).tolist() == [1, 2]

    by_length = torch.compile(
        to_torch(lambda x: x[: len(x) // 2]), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert [len(by_length(torch.ones(n))) for n in (4, 7)] == [2, 3]


@pytest.mark.usefixtures("reset_dynamo")
def test_untraceable_argument_only_breaks_graph():
    apply = to_torch(lambda f, x: f(x))
    compiled = torch.compile(lambda x: apply(jnp.sin, x + 1) * 2, backend="aot_eager")
    assert_close(compiled(torch.ones(2)), torch.full([2], 2.0).sin() * 2)


@pytest.mark.usefixtures("reset_dynamo")
def test_inductor_matches_eager(device):
    # With no kernel of its own to build, Inductor needs no compiler.
    compiled = torch.compile(lambda x, w: jax_layer(x, w)[0], fullgraph=True, dynamic=True)
    x, w = create_inputs(device, 5)
    results = compiled(x, w), torch_layer(x, w)[0]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y, (x, w), torch.ones_like(y)) for y in results))


def use_first_weight(x, used, unused, frozen, stacked):
    x, _ = jax.lax.scan(lambda x, weights: (x * weights[0], None), x, (used, stacked))
    return (x * jax.lax.stop_gradient(frozen)).sum()


@pytest.mark.usefixtures("reset_dynamo")
@pytest.mark.parametrize("mode", ["eager", "create_graph", "compile"])
def test_input_without_gradient_path_gets_none(mode, device):
    fn = to_torch(use_first_weight)
    fn = torch.compile(fn, backend="aot_eager", fullgraph=True) if mode == "compile" else fn
    inputs = [torch.ones(2, device=device, requires_grad=True) for _ in range(5)]
    gradients = torch.autograd.grad(
        fn(*inputs), inputs, allow_unused=True, create_graph=mode == "create_graph"
    )
    assert [x if x is None else x.tolist() for x in gradients] == [[1, 1], [2, 2], None, None, None]


def test_input_of_unused_result_gets_none():
    x, y = (torch.ones(1, requires_grad=True) for _ in range(2))
    to_torch(lambda x, y: (2 * x, 3 * y))(x, y)[0].backward()
    assert (x.grad.item(), y.grad) == (2, None)


@pytest.mark.usefixtures("reset_dynamo")
def test_dynamic_graph_raises_if_gradient_path_depends_on_size():
    fn = to_torch(lambda x, w: (x * w if x.shape[0] == 3 else x).sum())
    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=True)
    w = torch.ones((), requires_grad=True)
    compiled(torch.ones(4, requires_grad=True), w).backward()
    with pytest.raises(RuntimeError, match="dynamic=False"):
        compiled(torch.ones(3, requires_grad=True), w).backward()


@pytest.mark.parametrize("interface", ["to_torch", "backend"])
def test_gradient_without_memory_is_read_as_zeros(interface, device):
    options = {"speed_fallbacks": False}
    sine = {
        "to_torch": to_torch(jnp.sin),
        "backend": torch.compile(lambda x: x.sin(), backend="fnlib", options=options),
    }[interface]
    x = torch.linspace(-1, 1, 1000, device=device, requires_grad=True)
    sine(x).sgn().sum().backward()  # The derivative of `sgn` is a `ZeroTensor`.
    assert (x.grad == 0).all()
