"""Run a jaxpr one operation at a time, except for a window of equations that is compiled.

Equations are indexed in program order, with the body of a loop or a branch before the equation
that holds it. Control flow that is not entirely inside the window is driven from Python, so the
window can lie inside a loop.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer

from fnlib import jaxprs
from fnlib.bisector._function.float64 import evaluate_eagerly
from fnlib.jaxprs import ClosedJaxpr, Hook, JaxprEqn, Var

type _BodyFunction = Callable[[Sequence[Any]], list[Any]]

_CONTROL_FLOW_PRIMITIVES = jaxprs.CALL_PRIMITIVES | {"scan", "while", "cond", "shard_map"}


def iterate_equations(jaxpr: ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations at every depth, in the order of their indices."""
    for eqn in jaxpr.eqns:
        for body in _get_bodies(eqn):
            yield from iterate_equations(body)
        yield eqn


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """Consecutive equations of one jaxpr, as a function of `inputs`."""

    eqns: Sequence[JaxprEqn]
    stop: int
    """One more than the index of the last equation."""
    constants: jaxprs.Env
    inputs: Sequence[Var]
    outputs: Sequence[Var]

    def evaluate(self, *args: Any, hook: Hook = jaxprs.bind_equation) -> list[Any]:
        env = self.constants | dict(zip(self.inputs, args, strict=True))
        jaxprs.evaluate_equations(self.eqns, env, hook=hook)
        return [env[var] for var in self.outputs]


@dataclasses.dataclass(frozen=True)
class _WindowSplit:
    """The equations of one jaxpr, split at the window."""

    before: Sequence[JaxprEqn]
    segment: Segment | None
    after: Sequence[JaxprEqn]
    live_vars: set[Var]
    """The variables that are read after `before`."""
    indices: dict[int, list[int]]
    """By the `id` of an equation: the first index of each of its bodies, then its own index."""


class Stepper:
    """Passes each segment of `window` to `run_segment`, and every other equation to `hook`.

    Attributes:
        equation_index: The index of the equation that was started last.
        trip_counts: For the index of each `while`, the most condition tests in one execution.
    """

    def __init__(
        self,
        window: range = range(0),
        run_segment: Callable[[Segment, list[Any]], Sequence[Any]] | None = None,
        hook: Hook = evaluate_eagerly,
        expected_trip_counts: Mapping[int, int] | None = None,
    ) -> None:
        self._window, self._run_segment, self._hook = window, run_segment, hook
        self._expected_trip_counts = expected_trip_counts
        self._get_split = functools.cache(self._split_at_window)
        self.equation_index = 0
        self.trip_counts: dict[int, int] = {}

    def run(self, jaxpr: ClosedJaxpr, args: Sequence[Any], first_index: int = 0) -> list[Any]:
        split = self._get_split(jaxpr, first_index)

        def run_equation(eqn: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
            *body_indices, self.equation_index = split.indices[id(eqn)]
            name = eqn.primitive.name
            # Under `shard_map` each device has its own predicate, which Python cannot follow.
            is_per_device = name in ("while", "cond") and any(isinstance(x, Tracer) for x in inputs)
            if not body_indices or is_per_device or eqn.params.get("length") == 0:
                return self._hook(eqn, inputs)
            bodies: list[_BodyFunction] = [
                functools.partial(self.run, body, first_index=index)
                for body, index in zip(_get_bodies(eqn), body_indices, strict=True)
            ]
            if name == "while":
                bodies[0] = self._bound_trip_count(bodies[0], self.equation_index)
            return _DRIVERS.get(name, _run_call)(eqn, inputs, *bodies)

        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))
        jaxprs.evaluate_equations(split.before, env, hook=run_equation, keep=split.live_vars)
        if segment := split.segment:
            assert self._run_segment is not None
            outputs = self._run_segment(segment, [env[var] for var in segment.inputs])
            env.update(zip(segment.outputs, outputs, strict=True))
            output_vars = _get_vars(jaxpr.outvars)
            jaxprs.evaluate_equations(split.after, env, hook=run_equation, keep=output_vars)
        return [jaxprs.read_atom(env, atom) for atom in jaxpr.outvars]

    def _bound_trip_count(self, condition: _BodyFunction, loop_index: int) -> _BodyFunction:
        """Stop a loop at about twice its expected trip count: other arithmetic may not converge."""
        counter, expected_counts = itertools.count(1), self._expected_trip_counts

        def test_condition(args: Sequence[Any]) -> list[Any]:
            trip_count = next(counter)
            self.trip_counts[loop_index] = max(trip_count, self.trip_counts.get(loop_index, 0))
            if expected_counts is None or trip_count <= 2 * expected_counts.get(loop_index, 0) + 8:
                return condition(args)
            return [False]

        return test_condition

    def _split_at_window(self, jaxpr: ClosedJaxpr, first_index: int) -> _WindowSplit:
        eqns, indices, window_positions = jaxpr.eqns, {}, []
        for position, eqn in enumerate(eqns):
            sizes = (sum(1 for _ in iterate_equations(body)) for body in _get_bodies(eqn))
            eqn_indices = indices[id(eqn)] = list(itertools.accumulate(sizes, initial=first_index))
            if eqn_indices[0] in self._window and eqn_indices[-1] in self._window:
                window_positions.append(position)
            first_index = eqn_indices[-1] + 1
        output_vars = _get_vars(jaxpr.outvars)
        if not window_positions:
            return _WindowSplit(eqns, None, (), output_vars, indices)
        start, stop = window_positions[0], window_positions[-1] + 1
        members, live_vars = eqns[start:stop], output_vars.union(jaxprs.find_free_vars(eqns[stop:]))
        # Constants must not become arguments, or faults of constant folding would vanish.
        constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
        segment = Segment(
            members,
            indices[id(members[-1])][-1] + 1,
            constants,
            inputs=[var for var in jaxprs.find_free_vars(members) if var not in constants],
            outputs=[var for eqn in members for var in eqn.outvars if var in live_vars],
        )
        live_vars.update(segment.inputs)
        return _WindowSplit(eqns[:start], segment, eqns[stop:], live_vars, indices)


def _get_bodies(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    if eqn.primitive.name == "while":
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    return jaxprs.get_subjaxprs(eqn) if eqn.primitive.name in _CONTROL_FLOW_PRIMITIVES else []


def _get_vars(atoms: Sequence[jaxprs.Atom]) -> set[Var]:
    return {atom for atom in atoms if isinstance(atom, Var)}


def _run_call(eqn: JaxprEqn, inputs: list[Any], body: _BodyFunction) -> list[Any]:
    return body(inputs)


def _run_cond(eqn: JaxprEqn, inputs: list[Any], *branches: _BodyFunction) -> list[Any]:
    return branches[min(max(int(inputs[0]), 0), len(branches) - 1)](inputs[1:])


def _run_while(
    eqn: JaxprEqn, inputs: list[Any], condition: _BodyFunction, body: _BodyFunction
) -> list[Any]:
    body_start = eqn.params["cond_nconsts"]
    state_start = body_start + eqn.params["body_nconsts"]
    state = inputs[state_start:]
    # Under `vmap` each row has its own predicate, and finished rows retain their state.
    while (
        active := jax.device_get(jnp.asarray(condition([*inputs[:body_start], *state])[0]))
    ).any():
        new_state = body([*inputs[body_start:state_start], *state])
        state = new_state if active.all() else _select_rows(active, new_state, state)
    return state


def _run_scan(eqn: JaxprEqn, inputs: list[Any], body: _BodyFunction) -> list[Any]:
    constant_count, carry_count = jaxprs.get_scan_arity(eqn)
    carry, length = inputs[constant_count : constant_count + carry_count], eqn.params["length"]
    sequences, stacks = list(map(jnp.asarray, inputs[constant_count + carry_count :])), None
    for index in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        outputs = body([*inputs[:constant_count], *carry, *_get_rows(sequences, index)])
        carry, rows = outputs[:carry_count], outputs[carry_count:]
        if stacks is None:
            stacks = [jax.lax.broadcast(row, (length,)) for row in rows]
        stacks = _set_rows(stacks, rows, index)
    return [*carry, *(stacks or ())]


def _run_shard_map(eqn: JaxprEqn, inputs: list[Any], body: _BodyFunction) -> list[Any]:
    return jaxprs.shard_map_like(eqn, body)(inputs)


@jax.jit
def _select_rows(mask: Any, new_state: list[Any], old_state: list[Any]) -> list[Any]:
    return [
        jnp.where(jax.lax.broadcast_in_dim(mask, new.shape, tuple(range(mask.ndim))), new, old)
        for new, old in zip(new_state, old_state, strict=True)
    ]


@jax.jit
def _get_rows(sequences: list[Any], index: Any) -> list[Any]:
    return [jax.lax.dynamic_index_in_dim(x, index, keepdims=False) for x in sequences]


@functools.partial(jax.jit, donate_argnums=0)
def _set_rows(stacks: list[Any], rows: list[Any], index: Any) -> list[Any]:
    return [stack.at[index].set(row) for stack, row in zip(stacks, rows, strict=True)]


_DRIVERS: dict[str, Callable[..., list[Any]]] = {
    "cond": _run_cond,
    "while": _run_while,
    "scan": _run_scan,
    "shard_map": _run_shard_map,
}
