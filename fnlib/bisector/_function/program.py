"""The user's function, traced into the form that a worker process can run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.core import Tracer

from fnlib import jaxprs
from fnlib._common import is_array
from fnlib.bisector._diagnosis import Culprit
from fnlib.bisector._function.comparison import to_numpy
from fnlib.bisector._function.pickling import dumps
from fnlib.bisector._function.runner import Runner, Variant
from fnlib.bisector._function.stepper import iterate_equations
from fnlib.jaxprs import ClosedJaxpr, SourceLine

# Their rules cannot be pickled, and are not needed once tracing has taken the derivatives.
_CUSTOM_DERIVATIVE_PRIMITIVES = ("custom_jvp_call", "custom_vjp_call")
_MAX_SMALL_ELEMENT_COUNT = 2**27


@dataclasses.dataclass(frozen=True)
class ProgramInfo:
    """What a diagnosis says about a program. It holds no JAX objects."""

    equations: Sequence[tuple[str, SourceLine | None]]
    """The primitive's name and the source line, by equation index."""
    output_names: Sequence[str]
    platform: str
    environment: str
    """The version of JAX and the kind of device, for a bug report."""

    def get_culprit(self, equation_index: int, fusion: str | None = None) -> Culprit | None:
        name, source = self.equations[equation_index]
        return Culprit(source.file, source.line, source.text, name, fusion) if source else None


@dataclasses.dataclass(frozen=True)
class TracedProgram:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    traced: jaxprs.TracedFunction
    is_dynamic: Callable[[Any], bool]
    inlined_jaxpr: ClosedJaxpr

    @classmethod
    def from_function(cls, fn: Callable[..., Any], args: tuple[Any, ...]) -> Self:
        if not callable(fn):
            raise TypeError(f"fn must be callable, got {type(fn).__name__}.")
        leaves = jax.tree.leaves(args)
        for leaf in leaves:
            if isinstance(leaf, Tracer | jax.ShapeDtypeStruct):
                raise TypeError(
                    f"args must hold concrete arrays, got {type(leaf).__name__}. "
                    "Call bisect outside any jit."
                )
        # Python numbers are traced, as by `jax.jit`, unless the function needs their values.
        is_dynamic = _is_array_or_number if all(map(_is_array_or_number, leaves)) else is_array
        try:
            traced = jaxprs.trace_function(fn, args, dynamic=is_dynamic)
        except (TypeError, ValueError, IndexError):
            if is_dynamic is is_array or all(map(is_array, leaves)):
                raise
            is_dynamic = is_array
            traced = jaxprs.trace_function(fn, args, dynamic=is_dynamic)
        inlined_jaxpr = jaxprs.inline_calls(traced.jaxpr, jaxprs.CALL_PRIMITIVES - {"remat2"})
        return cls(fn, args, traced, is_dynamic, jaxprs.eliminate_dead_code(inlined_jaxpr))

    def create_info(self) -> ProgramInfo:
        equations = iterate_equations(self.inlined_jaxpr)
        return ProgramInfo(
            [(eqn.primitive.name, jaxprs.get_source_line(eqn)) for eqn in equations],
            list(self._get_output_names().values()),
            jax.default_backend(),
            f"jax {jax.__version__} on {jax.devices()[0].device_kind}",
        )

    @functools.cached_property
    def is_small(self) -> bool:
        """Whether the program is pure, runs on the CPU, and can hold all its values at once."""
        jaxpr = self.inlined_jaxpr
        variables = [*jaxpr.invars, *(v for eqn in iterate_equations(jaxpr) for v in eqn.outvars)]
        element_count = sum(getattr(var.aval, "size", 0) for var in variables)
        is_on_cpu = jax.default_backend() == "cpu"
        return is_on_cpu and not jaxpr.effects and element_count <= _MAX_SMALL_ELEMENT_COUNT

    def pickle_runner_factory(self, returns_numpy: bool = False) -> bytes:
        """Return the `pickled_factory` of a worker that holds a `Runner` for this program."""
        jaxpr, mesh = _inline_custom_derivatives(self.traced.jaxpr), jax.sharding.get_mesh()
        args = jaxpr, self.inlined_jaxpr, self.traced.inputs, mesh, self.is_small, returns_numpy
        return dumps((Runner, args))

    def create_variant(self, fn: Callable[..., Any]) -> Variant:
        """Trace another function of the same arguments."""
        traced = jaxprs.trace_function(fn, self.args, dynamic=self.is_dynamic)
        return Variant(pickled_jaxpr=dumps(_inline_custom_derivatives(traced.jaxpr)))

    def select_jit(self) -> tuple[Callable[..., Any], str]:
        """Return the `jit` that accepts these arguments and results, and its qualified name."""
        has_static_input = len(self.traced.inputs) < len(jax.tree.leaves(self.args))
        has_static_output = len(self.inlined_jaxpr.outvars) < self.traced.out_tree.num_leaves
        if not (has_static_input or has_static_output):
            return jax.jit, "jax.jit"
        import equinox  # Slow to import, and every worker imports this package.

        return equinox.filter_jit, "equinox.filter_jit"

    def evaluate_reference(self, reference: Any, like: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return the flat arrays that `reference` holds or computes, with the shapes of `like`."""
        # A result can be callable too: a training step returns a model.
        treedef = jax.tree.structure(reference)
        is_result = treedef == self.traced.out_tree and not jax.tree_util.treedef_is_leaf(treedef)
        if callable(reference) and not is_result:
            reference = reference(*self.args)
        try:
            leaves = self.traced.out_tree.flatten_up_to(reference)
        except ValueError as error:
            raise ValueError(f"reference must have the result's structure: {error}") from None
        names = self._get_output_names()
        arrays = to_numpy([leaves[index] for index in names])
        for name, array, example in zip(names.values(), arrays, like, strict=True):
            if array.shape != example.shape:
                raise ValueError(
                    f"reference must have shape {example.shape} for {name}, got {array.shape}."
                )
        return arrays

    def _get_output_names(self) -> dict[int, str]:
        """Return the name of each output of the jaxpr, by its index among the result's leaves."""
        placeholders = [jax.ShapeDtypeStruct((), bool) for _ in self.inlined_jaxpr.outvars]
        paths = jax.tree.leaves_with_path(self.traced.unflatten(placeholders))
        return {
            index: "result" + jax.tree_util.keystr(path)
            for index, (path, leaf) in enumerate(paths)
            if isinstance(leaf, jax.ShapeDtypeStruct)
        }


def _is_array_or_number(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex)


def _inline_custom_derivatives(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    return jaxprs.inline_calls(jaxpr, _CUSTOM_DERIVATIVE_PRIMITIVES)
