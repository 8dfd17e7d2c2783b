"""Walk, rewrite and inline the jaxprs inside `jit`, control flow and custom derivatives."""

import contextlib
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from fnlib.jaxprs._interpreter import Hook, bind_equation, evaluate_jaxpr
from fnlib.jaxprs._jax_internals import UnspecifiedValue, config, core, shard_map

CALL_PRIMITIVES = frozenset(
    {"jit", "closed_call", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}
)
"""Primitives that evaluate one jaxpr once on their operands. Inlining the last three preserves
values, but removes the rematerialization or the custom derivative."""

# The jaxprs of other primitives (scatter, reduce, pallas_call) must keep a specific form.
_REWRITABLE = CALL_PRIMITIVES | {"scan", "while", "cond", "shard_map", "custom_linear_solve"}


def get_subjaxprs(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    """Return the jaxprs among the parameters of `eqn`."""
    groups = (param if isinstance(param, tuple) else (param,) for param in eqn.params.values())
    return [value for group in groups for value in group if isinstance(value, ClosedJaxpr)]


def get_body(eqn: JaxprEqn) -> ClosedJaxpr:
    """Return the jaxpr of a `scan` or of a primitive in `CALL_PRIMITIVES`."""
    (jaxpr,) = get_subjaxprs(eqn)
    return jaxpr


def get_scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Return the numbers of constant and of carried operands of a `scan`."""
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def shard_map_like(
    eqn: JaxprEqn, fn: Callable[[Sequence[Any]], Sequence[Any]]
) -> Callable[[Sequence[Any]], list[Any]]:
    """Map `fn`, a function of a list of arrays, with the settings of the `shard_map` `eqn`."""
    mapped = jax.shard_map(
        lambda *args: tuple(fn(args)),
        axis_names=eqn.params["newly_manual_axes"],
        **{name: eqn.params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
    )
    return lambda inputs: list(mapped(*inputs))


def walk_equations(
    jaxpr: ClosedJaxpr, parents: tuple[JaxprEqn, ...] = ()
) -> Iterator[tuple[JaxprEqn, tuple[JaxprEqn, ...]]]:
    """Yield every equation at any depth in program order, with its parents, outermost first."""
    for eqn in jaxpr.eqns:
        yield eqn, parents
        for inner in get_subjaxprs(eqn):
            yield from walk_equations(inner, (*parents, eqn))


def rewrite_jaxpr(
    jaxpr: ClosedJaxpr, hook: Hook, avals: Sequence[Any] | None = None
) -> ClosedJaxpr:
    """Trace the evaluation of `jaxpr` with `hook`, on `avals` or on its own input types."""
    inputs = jaxpr.in_avals if avals is None else avals
    return jax.make_jaxpr(lambda *args: evaluate_jaxpr(jaxpr, *args, hook=hook))(*inputs)


def map_subjaxprs(eqn: JaxprEqn, transform: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """Apply `transform` to each jaxpr of a call, a loop, a `cond` or a `shard_map`.

    `transform` must preserve the input and output types. Custom derivative rules are unchanged.
    """
    if eqn.primitive.name not in _REWRITABLE:
        return eqn

    def map_param(value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            result = transform(value)
            if result.consts and eqn.primitive.name != "jit":
                # Only the jaxpr of a `jit` may have constants.
                return jax.make_jaxpr(jax.jit(core.jaxpr_as_fun(result)))(*result.in_avals)
            return result
        if isinstance(value, tuple) and any(isinstance(item, ClosedJaxpr) for item in value):
            items = [map_param(item) for item in value]
            return tuple(items) if type(value) is tuple else type(value)(*items)
        return value

    with _use_manual_axes(eqn):
        return eqn.replace(params={name: map_param(value) for name, value in eqn.params.items()})


def apply_recursively(hook: Hook) -> Hook:
    """Return a hook that applies `hook` inside an equation's jaxprs, and then to the equation."""

    def apply_hook(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
        return hook(map_subjaxprs(eqn, lambda inner: rewrite_jaxpr(inner, apply_hook)), inputs)

    return apply_hook


def inline_calls(
    jaxpr: ClosedJaxpr, calls: Collection[str] = ("jit", "closed_call")
) -> ClosedJaxpr:
    """Replace the primitives named in `calls` with their bodies, at every depth.

    A `jit` that constrains shardings is retained, because its body does not hold the constraints.
    """

    def inline_call(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
        shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
        is_unconstrained = all(isinstance(sharding, UnspecifiedValue) for sharding in shardings)
        if eqn.primitive.name in calls and is_unconstrained:
            return evaluate_jaxpr(get_body(eqn), *inputs, hook=inline_call)
        inlined = map_subjaxprs(eqn, lambda inner: rewrite_jaxpr(inner, inline_call))
        return bind_equation(inlined, inputs)

    return rewrite_jaxpr(jaxpr, inline_call)


@contextlib.contextmanager
def _use_manual_axes(eqn: JaxprEqn) -> Generator[None]:
    """Bring the mesh axes of a `shard_map` into scope, as they were when its body was traced."""
    if eqn.primitive.name != "shard_map":
        yield
        return
    mesh, axes = eqn.params["mesh"], eqn.params["newly_manual_axes"]
    with (
        core.extend_axis_env_nd([(name, mesh.shape[name]) for name in axes]),
        jax.sharding.use_abstract_mesh(shard_map._as_manual_mesh(mesh, axes)),
        config._check_vma(eqn.params["check_vma"]),
    ):
        yield
