"""Convert a function of pytrees to a jaxpr over flat arrays, and transform entire jaxprs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from fnlib._common import StaticTree, is_array, partition_tree
from fnlib.jaxprs._jax_internals import partial_eval


@dataclasses.dataclass(frozen=True, eq=False)
class TracedFunction:
    """The result of `trace_function`.

    Attributes:
        jaxpr: The function over flat arrays.
        inputs: The traced leaves of `(args, kwargs)`, one for each input of `jaxpr`.
        static_result: The function's result without the outputs of `jaxpr`.
    """

    jaxpr: ClosedJaxpr
    inputs: list[Any]
    static_result: StaticTree

    @property
    def out_tree(self) -> Any:
        """The structure of the function's result."""
        return self.static_result.treedef

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """Return the function's result, given the outputs of its jaxpr."""
        return self.static_result.combine(outputs)


def trace_function(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic: Callable[[Any], bool] = is_array,
) -> TracedFunction:
    """Trace `fn(*args, **kwargs)` without caching, with respect to the `dynamic` leaves.

    Other leaves of the arguments and of the result pass through unchanged. Arrays and tracers that
    `fn` closes over become `jaxpr.consts`.
    """
    inputs, static_arguments = partition_tree((tuple(args), kwargs or {}), dynamic)
    static_results = []

    def call_flat(*arrays: Any) -> list[Any]:
        args, kwargs = static_arguments.combine(arrays)
        result = fn(*args, **kwargs)
        outputs, static = partition_tree(result, lambda leaf: is_array(leaf) or dynamic(leaf))
        static_results.append(static)
        return outputs

    call_flat.__name__ = call_flat.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    jaxpr = jax.make_jaxpr(call_flat)(*inputs)
    return TracedFunction(jaxpr, inputs, static_results[-1])


def eliminate_dead_code(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Remove the equations that no output or effect needs. All inputs are retained."""
    used_outputs = [True] * len(jaxpr.outvars)
    opened = convert_consts_to_inputs(jaxpr)
    pruned, _ = partial_eval.dce_jaxpr(opened, used_outputs, instantiate=True)
    return pruned.with_consts(jaxpr.consts)


def convert_consts_to_inputs(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Make the constants of `jaxpr` its first inputs, so that it references no array or tracer."""
    return jaxpr.with_consts(())


def expand_high_level_primitives(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Replace JAX's high-level ("hijax") primitives, such as `searchsorted`, with `lax` ones."""
    return partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr
