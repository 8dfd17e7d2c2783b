"""Add meshes to types and jaxprs, and remove them."""

import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from fnlib.jaxprs import (
    CALL_PRIMITIVES,
    ClosedJaxpr,
    JaxprEqn,
    bind_equation,
    evaluate_jaxpr,
    get_body,
    map_subjaxprs,
)
from fnlib.jaxprs._jax_internals import core, empty_concrete_mesh, use_concrete_mesh

_NO_MESH = AbstractMesh((), ())
_SHARDING_PARAMS = ("sharding", "out_sharding")
_SHARDING_CASTS = ("reshard", "sharding_constraint", "pvary")

UNSHARDED_PARAM_RULES: dict[str, Callable[[JaxprEqn], dict[str, Any]]] = {}
"""By primitive name, returns the parameters with which `evaluate_unsharded` binds an equation."""


@contextlib.contextmanager
def disable_mesh() -> Generator[None]:
    """Trace for a single device, regardless of the current mesh."""
    with jax.sharding.use_abstract_mesh(_NO_MESH), use_concrete_mesh(empty_concrete_mesh):
        yield


def get_mesh(avals: Sequence[Any]) -> AbstractMesh:
    """Return the first non-empty mesh in `avals`, or else the current mesh, which may be empty."""
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def to_unsharded_aval(aval: Any) -> Any:
    """Return `aval` as the type of an array on a single device."""
    with disable_mesh():
        return core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)


def reshape_aval(aval: Any, sources: Sequence[int | None], shape: Sequence[int]) -> Any:
    """Return `aval` with `shape`. Axis `i` is sharded like axis `sources[i]`, unless it is None."""
    spec = aval.sharding.spec
    entries = [None if source is None else spec[source] for source in sources]
    sharding = aval.sharding.update(spec=spec.update(partitions=entries))
    return aval.update(shape=tuple(shape), sharding=sharding)


def shard_aval(aval: Any, mesh: AbstractMesh, entries: Mapping[Any, Any]) -> Any:
    """Return `aval` with each axis in `entries` sharded over the named explicit mesh axes."""
    spec = [entries.get(axis, entry) for axis, entry in enumerate(aval.sharding.spec)]
    return aval.update(sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def reshard_like(x: Any, aval: Any) -> Any:
    """Return `x` with the explicit sharding of `aval`."""
    if jax.typeof(x).sharding.spec == aval.sharding.spec:
        return x
    return jax.sharding.reshard(
        x, NamedSharding(get_mesh([aval, jax.typeof(x)]), aval.sharding.spec)
    )


def evaluate_unsharded(program: ClosedJaxpr, *args: Any) -> list[Any]:
    """Evaluate `program` on single-device arrays. Custom derivative rules are dropped."""

    def remove_mesh(inner: ClosedJaxpr) -> ClosedJaxpr:
        return jax.make_jaxpr(lambda *xs: evaluate_unsharded(inner, *xs))(
            *map(to_unsharded_aval, inner.in_avals)
        )

    def bind_unsharded(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        name, inputs = eqn.primitive.name, [*map(_to_unsharded_constant, inputs)]
        with disable_mesh():
            if name in _SHARDING_CASTS:
                return inputs
            if name in CALL_PRIMITIVES:
                return evaluate_jaxpr(get_body(eqn), *inputs, hook=bind_unsharded)
            if rule := UNSHARDED_PARAM_RULES.get(name):
                return bind_equation(eqn, inputs, **rule(eqn))
            unset = {key: None for key in _SHARDING_PARAMS if key in eqn.params}
            return bind_equation(map_subjaxprs(eqn, remove_mesh), inputs, **unset)

    return [*map(_to_unsharded_constant, evaluate_jaxpr(program, *args, hook=bind_unsharded))]


def _to_unsharded_constant(x: Any) -> Any:
    has_mesh = not isinstance(x, core.Tracer) and not jax.typeof(x).sharding.mesh.empty
    return np.array(x) if has_mesh else x


def with_automatic_sharding(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `fn(parameters, *arrays)` so that explicit mesh axes are automatic inside it.

    A result is sharded like the first of `arrays` that has its shape. Otherwise each of its
    axes is sharded like the next axis of that length in the first array.
    """

    def wrapper(parameters: Any, *arrays: Any) -> Any:
        avals = [jax.typeof(x) for x in jax.tree.leaves((arrays, parameters))]
        mesh = get_mesh(avals)
        if not mesh.explicit_axes:
            return fn(parameters, *arrays)
        automatic = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
        with jax.sharding.use_abstract_mesh(automatic):
            results = fn(*jax.sharding.reshard((parameters, *arrays), PartitionSpec()))
        array_avals = avals[: len(jax.tree.leaves(arrays))]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.tree.map(
                lambda y: jax.sharding.reshard(y, _infer_result_spec(y, array_avals)), results
            )

    return wrapper


def _infer_result_spec(result: Any, avals: Sequence[Any]) -> PartitionSpec:
    template = next((aval for aval in avals if aval.shape == result.shape), avals[0])
    unmatched, spec = list(zip(template.shape, template.sharding.spec, strict=True)), []
    for length in result.shape:
        match = next((pair for pair in unmatched if pair[0] == length), None)
        spec.append(match and unmatched.pop(unmatched.index(match))[1])
    return PartitionSpec(*spec)
