"""Special values, exact rounding, large tensors and invalid inputs."""

import math
import re
from unittest import mock

import jax
import pytest
import torch
from fnlib_torch import explain
from fnlib_torch.backend._subgraph import Subgraph
from fnlib_torch.backend.lowerings._arithmetic import compute_sqrt, divide_exactly
from torch.nn import functional as F

from benchmarks.harness.h100 import compile_for_h100, is_cuda_plugin_installed
from tests.adapters.backend.helpers import assert_matches_eager, compile_with_fnlib

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 89.0, -200.0, 1e30]
UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor isinf
    isnan log log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign signbit sin
    sinh sqrt tan tanh trunc
"""
BINARY = """
    add atan2 copysign div eq floor_divide fmax fmin fmod ge hypot logical_xor maximum minimum mul
    ne pow remainder
"""


def assert_all_match_eager(functions, *args):
    """Compare XLA's own results with eager, without the rerun in torch that zeros would cause."""

    def fn(*args):
        return {name: function(*args) for name, function in functions.items()}

    with mock.patch("fnlib_torch.backend._subgraph.check_singular_inputs", return_value=[]):
        actual = compile_with_fnlib(fn)(*args)
    expected, mismatches = fn(*args), {}
    for name in functions:
        try:
            torch.testing.assert_close(
                actual[name], expected[name], rtol=1e-4, atol=1e-5, equal_nan=True
            )
        except AssertionError as error:
            mismatches[name] = str(error)
    assert not mismatches, "\n".join(f"{name}: {error}" for name, error in mismatches.items())


def test_unary_operators_match_eager_on_special_values():
    functions = {name: getattr(torch, name) for name in UNARY.split()}
    functions |= {name: getattr(F, name) for name in ("elu", "hardtanh", "leaky_relu", "softplus")}
    functions |= {f"** {p}": lambda x, p=p: x**p for p in (0, 2, -1, 0.5, -0.5, 1.5, 7)}
    assert_all_match_eager(functions, torch.tensor(SPECIAL))


def test_binary_operators_match_eager_on_special_values():
    values = torch.tensor(SPECIAL[:-1])
    functions = {name: getattr(torch, name) for name in BINARY.split()}
    assert_all_match_eager(functions, values[:, None], values)


@pytest.mark.optimized
def test_library_reductions_propagate_nan():
    x = torch.randn(96, 256)
    x[3, 7], x[4], x[5, 9], x[6, 100:102] = math.nan, -math.inf, math.inf, math.nan
    functions = {
        "max": torch.max,
        "amin": lambda x: x.amin(0),
        "max.dim": lambda x: tuple(x.max(1)),
        "argmin": lambda x: x.argmin(1),
        "norm": lambda x: torch.linalg.vector_norm(x, math.inf, 1),
        "relu": lambda x: x.relu().sum(1),
        "clamp": lambda x: x.clamp(-1, 1).mean(1),
        "minimum": lambda x: torch.minimum(x, -x).sum(0),
        "softmax": lambda x: x.softmax(1),
        "log_softmax": lambda x: x.log_softmax(1),
        "logsumexp": lambda x: x.logsumexp(1),
        "exp": lambda x: x.exp().sum(1),
        "log": lambda x: (x + 9).log().sum(1),
        "tanh": lambda x: x.tanh().sum(1),
        "sigmoid": lambda x: x.sigmoid().sum(1),
        "erf": lambda x: x.erf().sum(1),
        "rsqrt": lambda x: (x.abs() + 1).rsqrt().sum(1),
        "pool": lambda x: F.max_pool2d(x[None], 3, 2, 1, return_indices=True),
        "plain pool": lambda x: F.max_pool2d(x.view(2, 3, 64, 64), 2),
        "hardtanh": lambda x: F.hardtanh(x).sum(1),
        "maximum": lambda x: torch.maximum(x, x[0]).sum(1),
        "cumsum": lambda x: x.cumsum(1) / 16,
        "sort": lambda x: tuple(x[3:7].sort(descending=True, stable=True)),
    }
    assert_all_match_eager(functions, x)


@pytest.mark.optimized
def test_floor_of_quotient_matches_eager_exactly(device):
    def fn(n):
        buckets = (torch.log(n / 8) / math.log(16) * 8).long()  # T5's relative positions
        logarithms = [buckets, n.log2().floor()] * n.is_cpu  # CUDA's `log` is not exactly rounded.
        quotients = (n / 49).floor(), n / n.max(), n * 41 / n.flip(0), n.reciprocal()
        rounded = (n * 1.001).bfloat16().float()
        return quotients, (n * n).sqrt().floor(), logarithms, rounded, (-n).byte()

    n = torch.arange(8.0, 9000, device=device)
    torch.testing.assert_close(compile_with_fnlib(fn)(n), fn(n), rtol=0, atol=0)


@pytest.mark.optimized
def test_float_arithmetic_is_not_reassociated():
    functions = {
        "epsilon": lambda x: torch.log(1 - torch.sigmoid(x) + 1e-8),
        "epsilon first": lambda x: 1 / (1e-8 + (x.tanh() - 1)),
        "through a view": lambda x: (1 - x.sigmoid())[None].t() + torch.full((1,), 1e-8) > 0,
        "twice by a scalar": lambda x: x * 0 / (d := x[0].abs() + 1e-30) / d,
        "twice by a tensor": lambda x: 1e-30 * x / (d := x.abs() * 1e-27 + 1e-25) / d,
        "by a quotient": lambda x: x * 1e30 / (x * 1e30 / (x * 1e10)),
        "scales": lambda x: x * 1e-30 * 1e-30 * 1e30 * 1e30,
        "two scaled": lambda x: (x * 1e18 * x.sign()) * 1e-20 * (x.flip(0) * 1e-30) * 1e30,
        "rounding": lambda x: (x + 12582912.0) - 12582912.0,
        "mask": lambda x: x.exp() * (x < 1),
        "float mask": lambda x: x.exp() * (x < 1).float(),
        "log of exp": lambda x: x.exp().log(),
        "exp by exp": lambda x: x.exp() * (-x).exp(),
        "over exp": lambda x: x.exp() / (x - 1).exp(),
        "log of root": lambda x: (x**1.5).log(),
        "root of square": lambda x: ((y := x * 1e20) * y).sqrt(),
        "power of power": lambda x: (x ** x.new_tensor(2.0).add(x * 0)) ** 1.5,
    }
    assert_all_match_eager(functions, torch.tensor([0.0, 1.3, 20.0, 130.0, -3.0]))


def test_infinite_weight_of_absent_class_does_not_reach_gradient():
    def fn(logits, labels):
        return F.cross_entropy(logits, labels, weight=1 / torch.tensor([2.0, 0.0, 1.0]))

    assert_matches_eager(fn, torch.randn(4, 3, requires_grad=True), torch.tensor([0, 2, -100, 0]))


def test_reduction_over_float_range_does_not_depend_on_earlier_executables():
    def compute_expectation(weights):
        return (weights * torch.arange(weights.shape[1], dtype=torch.float32)).sum(1)

    for length in (2, 7):
        assert_matches_eager(compute_expectation, torch.rand(20_000, length))


def test_inverse_real_fft_ignores_imaginary_part_of_constant_term():
    x = torch.complex(torch.ones(3), torch.tensor([math.inf, 1.0, 0.0]))
    assert_matches_eager(lambda x: torch.fft.irfft(x), x)


@pytest.mark.optimized
def test_attention_with_very_large_scores_matches_eager():
    def fn(q, k):
        return F.scaled_dot_product_attention(q * 1e9, k * 1e9, k)

    assert_matches_eager(fn, *torch.randn(2, 2, 2, 6, 8))


def test_attention_with_fully_masked_query_matches_eager():
    def fn(q, k, mask):
        return F.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True)

    q, k = (torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, 2))
    args, compiled = (q, k, torch.ones(5, 5).tril(-1).bool()), compile_with_fnlib(fn)
    assert_matches_eager(fn, *args, compiled=compiled)
    assert not explain(compiled, *args).fallbacks


@pytest.mark.parametrize(
    ("fn", "invalid"),
    [
        (lambda x, i: x[i], 4),
        (lambda x, i: x[:, i], -5),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x.index_select(1, i), -1),
        (lambda x, i: x.gather(0, i[None]), 4),
        (lambda x, i: x.take(i), 16),
        (lambda x, i: x.scatter(0, i[None], 1.0), -1),
        (lambda x, i: x.index_add(0, i, x[:2]), -1),
        (lambda x, i: x.index_fill(0, -i, 2.0), 5),
        (lambda x, i: x.index_put((i,), x[0]), 4),
        (lambda x, i: F.cross_entropy(x[:2], i), 4),
        (lambda x, i: F.cross_entropy(x[:2], i), -1),
        (lambda x, i: F.one_hot(i, 4), 4),
        (lambda x, i: F.binary_cross_entropy(i / 2, x[0, :2].sigmoid()), 3),
        (lambda x, i: x.masked_scatter(x < i[1] * 9 - 18, x[0]), 9),
        (lambda x, i: 7 // i, 0),
        (lambda x, i: 7 % i, 0),
    ],
)
def test_invalid_values_raise_as_in_eager(fn, invalid):
    x, valid, compiled = torch.randn(4, 4), torch.tensor([2, 1]), compile_with_fnlib(fn)
    assert_matches_eager(fn, x, valid, compiled=compiled)
    for function in fn, compiled:
        with pytest.raises((IndexError, RuntimeError)):
            function(x, torch.tensor([2, invalid]))


def test_failed_assumption_reruns_in_torch():
    def fn(base, exponent):
        return (base**exponent).t() + 1

    assert_matches_eager(fn, torch.tensor([[-1, 1, 2]] * 2), torch.tensor([[65], [-3]]))


def test_complex_fallback_keeps_conjugates_in_first_call():
    torch.manual_seed(0)
    assert_matches_eager(lambda x: torch.pinverse(x), torch.randn(5, 5, dtype=torch.complex64))


@pytest.mark.optimized
def test_products_are_rounded_before_they_are_added(device):
    def fn(a, b):
        return [
            a * a - b * b,
            a**2 - b.square(),
            -(a * 3.3) + b * 3.3,
            (a * a).view(8, -1).t() - (b * b).view(8, -1).t(),
            (a * a - b * b).sum(),
            F.gelu(a) - F.gelu(b),
            a / 7 - b / 7,
            (a * a).abs() - (b * b).abs(),
            (a * a).relu() - (b * b).relu(),
            (a * a).clamp(min=1e-6) - (b * b).clamp(min=1e-6),
            (a * a)[:, None].sum(1) - (b * b)[:, None].sum(1),
            a[:64, None] @ a[None, :64] - b[:64, None] @ b[None, :64],
            (torch.stack([a, b], 1) * torch.stack([a, -b], 1)).sum(1),
            a.view(-1, 2).prod(1) - b.view(-1, 2).prod(1),
            a.log10() - b.log10(),
        ]

    a = torch.linspace(0.1, 0.9, 2**15, device=device)
    assert [x.count_nonzero() for x in compile_with_fnlib(fn)(a, a.clone())] == [0] * 15


@pytest.mark.optimized
@pytest.mark.parametrize(
    "fn",
    [
        lambda p: p * torch.log(p + 1e-40),
        lambda p: p * p.clamp(min=1e-38).log(),
        lambda p: (p * 1e-20 * 1e-20 + p.roll(1) * 1e-20 * 1e-20).log2(),
        lambda p: (p * 125).softmax(0).log(),
        lambda p: (y := p * 1e-20) / y.norm(),
        lambda p: ((p + 1) * 1e-20).square().rsqrt(),
        lambda p: (p.double() + 1e-320).log(),
    ],
    ids=["epsilon", "clamp", "product", "softmax", "norm", "rsqrt", "float64"],
)
def test_subnormal_intermediates_match_eager(fn, device):
    p = torch.tensor([0.0, 0.25, 0.75], device=device)
    (actual,), _ = assert_matches_eager(fn, p, tolerance=1e-3)
    assert actual.isfinite().all()


@pytest.mark.optimized
@pytest.mark.parametrize(
    "fn",
    [
        lambda logits, p: torch.where(logits.exp() > 0, logits, -math.inf),
        lambda logits, p: logits.exp().relu()[None] == (logits - 1).exp(),
        lambda logits, p: logits.softmax(0).bool(),
        lambda logits, p: logits.double().exp().float().ceil(),
        lambda logits, p: (-p).sign(),
        lambda logits, p: torch.ops.aten.threshold_backward(logits, p, 0),
        lambda logits, p: (logits - 99).exp()[1:].argmax(),
        lambda logits, p: p.flip(0).argsort(stable=True),
        lambda logits, p: F.max_pool1d(p[None], 2, 1, return_indices=True)[1],
    ],
    ids=["greater", "equal", "bool", "ceil", "sign", "relu gradient", "argmax", "sort", "pool"],
)
def test_discontinuous_operators_distinguish_subnormals_from_zero(fn):
    assert_matches_eager(fn, torch.tensor([0.0, -95.0, -1.0]), torch.tensor([0.0, 1e-40, 0.5]))


@pytest.mark.optimized
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x * -95).exp(),
        lambda x: x * 1e-20 * 1e-20,
        lambda x: x * 1e-20 * 1e-20 * 1e30,
        lambda x: x * 1.6e-38 - x * 1.5e-38,
        lambda x: (y := x[:, None].expand(2, 2) * 1e-20) @ y,
        lambda x: (x * 1e-20).prod(),
        lambda x: (x.double() * 1e-40).float(),
    ],
    ids=["exp", "product", "rescaled", "difference", "matmul", "prod", "cast"],
)
def test_subnormal_results_are_not_flushed(fn):
    x = torch.ones(2)
    assert fn(x).all()
    torch.testing.assert_close(compile_with_fnlib(fn)(x), fn(x), rtol=0.01, atol=0)


@pytest.mark.optimized
def test_exact_zeros_do_not_rerun_in_torch():
    def fn(x, mask):
        weights = (x + (mask - 1) * 1e9).softmax(0)
        comparisons = (x * 2).relu() > 0, mask[None] == 0, (x > 0).float().sign()
        return comparisons, weights, weights.argmin(), x * mask, mask[:, None] @ x[None]

    with mock.patch.object(Subgraph, "compute_in_torch", side_effect=AssertionError):
        assert_matches_eager(fn, torch.tensor([-1.0, 2.0]), torch.tensor([0.0, 1.0]))


def test_epsilon_makes_subnormal_check_unnecessary():
    def count_reductions(fn):
        return sum(k.operations.count("reduce") for k in explain(fn, torch.rand(8)).kernels)

    assert count_reductions(lambda x: x / (x.sqrt() + 1e-8)) == 0
    assert count_reductions(lambda x: x / x.sqrt()) == 1


@pytest.mark.skipif(not is_cuda_plugin_installed(), reason="requires JAX's CUDA plugin")
@pytest.mark.optimized
def test_cuda_division_and_sqrt_compile_to_exactly_rounded_ptx(tmp_path):
    def fn(x, y):
        cuda = torch.device("cuda")
        return compute_sqrt(divide_exactly(x, y, cuda), cuda)

    x = jax.ShapeDtypeStruct((4096,), "float32")
    options = {
        "xla_dump_to": str(tmp_path),
        "xla_gpu_dump_llvmir": True,
        "xla_dump_emitter_re": ".*",
    }
    with jax.enable_x64():
        compile_for_h100(fn, x, x, compiler_options=options)
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert set(re.findall(r"\b(?:div|sqrt|rcp)\.\S+", ptx)) == {"div.rn.f64", "sqrt.rn.f64"}


def test_variance_matches_eager_where_float32_squares_overflow_or_underflow():
    compiled = compile_with_fnlib(lambda x: (x.std(1), x.var(1), torch.std_mean(x, 1)))
    for scale in (1, 1e18, 1e20, 1e-25):
        x = scale * (torch.rand(2, 2000) + 0.5)
        expected = x.std(1), x.var(1), torch.std_mean(x, 1)
        torch.testing.assert_close(compiled(x), expected, rtol=1e-4, atol=0)
