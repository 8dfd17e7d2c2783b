"""A circuit as a torch module."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import torch
from jaxtyping import Array, PyTree
from torch import Tensor

import fnlib.circuits as fc
from fnlib_torch._bridge.autograd import is_eager_call
from fnlib_torch._bridge.devices import CPU, get_jax_device
from fnlib_torch._bridge.random import draw_key, draw_seed, to_key
from fnlib_torch._bridge.tensors import needs_x64, to_numpy, use_x64
from fnlib_torch._wrappers.module import Module

_ARRAY_ARGUMENTS = ("x", "observed", "given", "labels", "prior")
# Shape inference substitutes this size and its successors for symbolic batch sizes.
_FIRST_PLACEHOLDER_SIZE = 101


class Circuit(Module):
    """Wrap a circuit, with `log_prob` as `forward` and the other queries as methods.

    Each query takes the arguments of its namesake in `fnlib.circuits`, as tensors, and raises
    on invalid data. Under `torch.compile` and `torch.func` an invalid row gives NaN instead, or
    -1 in an integer result.

    >>> circuit = Circuit.build(fc.quad_tree((2, 2)), fc.Categorical(4), fc.CP(), units=3)
    >>> circuit(circuit.sample(5)).shape
    torch.Size([5])

    Args:
        circuit: The circuit whose parameters are copied.

    Raises:
        TypeError: If `circuit` is not a `fnlib.circuits.Circuit`.
    """

    def __init__(self, circuit: fc.Circuit) -> None:
        if not isinstance(circuit, fc.Circuit):
            raise TypeError(
                f"circuit must be a fnlib.circuits.Circuit, got {type(circuit).__name__}."
            )
        super().__init__(circuit)
        self._forward = self._wrap_function(_run_query, _infer_query_result)
        self._variable_count = math.prod(circuit.graph.shape)

    @classmethod
    def build(cls, *args: Any, **kwargs: Any) -> "Circuit":
        """Call `fnlib.circuits.build` with a `key` from torch's generator, and wrap the result."""
        with jax.default_device(get_jax_device(CPU)):
            return cls(fc.build(*args, **kwargs, key=draw_key()))

    def forward(self, x: Tensor, observed: Tensor | None = None, **options: Any) -> Tensor:
        """Return `log_prob(x, observed)`."""
        return self.log_prob(x, observed, **options)

    def log_prob(self, x: Tensor, observed: Tensor | None = None, **options: Any) -> Tensor:
        """Return each row's log-probability, marginalizing NaN and unobserved values."""
        return self._call_query("log_prob", x=x, observed=observed, **options)

    def conditional_log_prob(self, x: Tensor, *, given: Tensor, **options: Any) -> Tensor:
        """Return each row's log-probability, conditioned on the values where `given` is True."""
        return self._call_query("conditional_log_prob", x=x, given=given, **options)

    def compute_probability(
        self, event: Mapping[Any, Any], *, given: Tensor | Mapping | None = None, **options: Any
    ) -> Tensor:
        """Return the probability of `event`, given another event or each row of a tensor."""
        given = _to_static_event(given) if isinstance(given, Mapping) else given
        event = _to_static_event(event) if isinstance(event, Mapping) else event
        return self._call_query("compute_probability", event=event, given=given, **options)

    def class_log_posterior(
        self, x: Tensor, observed: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Return `log p(class | x)` for a circuit whose outputs are `p(x | class)`."""
        return self._call_query("class_log_posterior", x=x, observed=observed, **options)

    def marginals(self, x: Tensor, observed: Tensor | None = None, **options: Any) -> Tensor:
        """Return the posterior probability of each value of each discrete variable."""
        return self._call_query("marginals", x=x, observed=observed, **options)

    def moments(self, x: Tensor, observed: Tensor | None = None, **options: Any) -> Any:
        """Return the posterior mean and variance of each variable."""
        return self._call_query("moments", x=x, observed=observed, **options)

    def compute_quantiles(
        self, x: Tensor, levels: float | Sequence[float] | Tensor, **options: Any
    ) -> Tensor | tuple[Tensor, ...]:
        """Return the posterior quantiles of each variable, for one level or for each of several."""
        return self._call_query(
            "compute_quantiles", x=x, levels=_to_static_value(levels), **options
        )

    def impute(self, x: Tensor, observed: Tensor | None = None, **options: Any) -> Tensor:
        """Replace each missing value of `x` with its posterior mode or mean."""
        return self._call_query("impute", x=x, observed=observed, **options)

    def mpe(self, x: Tensor, observed: Tensor | None = None, **options: Any) -> Tensor:
        """Replace the missing values of `x` with the most probable explanation."""
        return self._call_query("mpe", x=x, observed=observed, **options)

    def sample(
        self, count: int, *, generator: torch.Generator | None = None, **options: Any
    ) -> Tensor:
        """Draw `count` rows with `generator`, or with torch's default generator."""
        seed = draw_seed(self._get_device(), generator)
        return self._call_query("sample", count=count, seed=seed, **options)

    def sample_conditional(
        self,
        x: Tensor,
        observed: Tensor | None = None,
        *,
        generator: torch.Generator | None = None,
        **options: Any,
    ) -> Tensor:
        """Replace the missing values of `x` with a sample from their posterior."""
        seed = draw_seed(self._get_device(), generator)
        return self._call_query("sample_conditional", x=x, observed=observed, seed=seed, **options)

    def _call_query(self, query: str, **arguments: Any) -> Any:
        for name in _ARRAY_ARGUMENTS:
            if not isinstance(arguments.get(name), Tensor | Mapping | None):
                arguments[name] = torch.as_tensor(arguments[name], device=self._get_device())
        if "x" in arguments:
            arguments["x"] = _downcast_integers(arguments["x"])
        result = self._call_function(self._forward, query, **arguments)
        values = result[0] if isinstance(result, tuple) else result
        if _has_values(values) and self._has_invalid_row(query, values):
            self._check_arguments(query, arguments)
        return result

    def _has_invalid_row(self, query: str, result: Tensor) -> bool:
        """Return whether a row has the value that a jitted query returns instead of raising."""
        if not result.is_floating_point():
            return bool((result < 0).any())
        # These queries also return NaN for individual variables to which they do not apply.
        if query in ("marginals", "moments", "compute_quantiles"):
            values = result[..., 0] if query == "marginals" else result
            return bool(values.reshape(-1, self._variable_count).isnan().all(1).any())
        return bool(result.isnan().any())

    def _check_arguments(self, query: str, arguments: dict[str, Any]) -> None:
        """Repeat the query outside `jit`, where it raises for invalid data but not NaN weights."""
        host_arguments: dict[str, Any] = {
            name: to_numpy(value.cpu()) if torch.is_tensor(value) else value
            for name, value in arguments.items()
        }
        with use_x64(needs_x64(tensor.dtype for tensor in self._get_tensors())):
            _run_query(self.to_equinox(), query, **host_arguments)


def _has_values(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and is_eager_call([tensor])


def _downcast_integers(x: Tensor) -> Tensor:
    """Convert int64 data to int32 if that is lossless, which avoids JAX's 64-bit mode."""
    if x.dtype == torch.int64 and _has_values(x) and bool(((x32 := x.int()) == x).all()):
        return x32
    return x


def _to_static_value(value: Any) -> Any:
    """Convert a tensor, an array or a set to Python values, which are constants of the program."""
    if isinstance(value, set):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _to_static_event(event: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _to_static_value(value) for name, value in event.items()}


def _run_query(
    circuit: fc.Circuit, query: str, seed: Array | None = None, **arguments: Any
) -> PyTree:
    key = {} if seed is None else {"key": to_key(seed)}
    if circuit.levels:
        circuit, arguments = _replace_text_with_codes(circuit, arguments)
    return getattr(fc, query)(circuit, **arguments, **key)


def _replace_text_with_codes(
    circuit: fc.Circuit, arguments: dict[str, Any]
) -> tuple[fc.Circuit, dict[str, Any]]:
    """Make `circuit` read text columns as codes, and convert the labels of events to these."""
    levels = list(circuit.levels or ())
    codes: dict[Any, dict[Any, int]] = {}
    for index, (name, labels) in enumerate(
        zip(circuit.columns or range(len(levels)), circuit.levels or (), strict=True)
    ):
        if labels and any(isinstance(label, str) for label in labels):
            levels[index], codes[name] = None, {label: code for code, label in enumerate(labels)}

    def encode_labels(name: Any, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [encode_labels(name, item) for item in value]
        return codes[name].get(value, -1) if name in codes and isinstance(value, str) else value

    events = {
        parameter: {name: encode_labels(name, value) for name, value in event.items()}
        for parameter in ("event", "given")
        if isinstance(event := arguments.get(parameter), Mapping)
    }
    return dataclasses.replace(circuit, levels=tuple(levels)), arguments | events


def _infer_query_result(circuit: fc.Circuit, query: str, **arguments: Any) -> PyTree:
    """Return arrays with the types of a query's results, also for symbolic batch sizes."""
    placeholders: dict[Any, int] = {}

    def to_placeholder(size: Any) -> int:
        if not jax.export.is_symbolic_dim(size):
            return size
        return placeholders.setdefault(size, _FIRST_PLACEHOLDER_SIZE + len(placeholders))

    arrays = {
        name: jax.ShapeDtypeStruct(tuple(map(to_placeholder, array.shape)), array.dtype)
        for name, array in arguments.items()
        if name in _ARRAY_ARGUMENTS and hasattr(array, "shape")
    }
    static_arguments = {name: value for name, value in arguments.items() if name not in arrays}
    run = functools.partial(_run_query, circuit, query, **static_arguments)
    results = jax.eval_shape(run, **arrays)
    symbols = {size: symbol for symbol, size in placeholders.items()}
    return jax.tree.map(lambda x: jnp.zeros([symbols.get(n, n) for n in x.shape], x.dtype), results)
