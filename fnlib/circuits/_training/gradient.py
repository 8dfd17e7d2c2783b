"""Training with an optax optimizer."""

from collections.abc import Callable
from typing import ClassVar

import jax
import optax
from jaxtyping import Array, Float, PyTree

from fnlib.circuits._model.circuit import Circuit
from fnlib.circuits._training.steps import Batch, Objective, State
from fnlib.jaxprs.digest import compute_exact_digest

type Loss = Callable[[Circuit], Float[Array, ""]]


@jax.tree_util.register_static
class GradientRule:
    """An optax optimizer as a training rule.

    `optax.adam(0.01)` creates new closures on every call. Rules are therefore compared by the
    program that they trace to, so that a second `fit` with an equal optimizer compiles nothing.
    """

    is_counting: ClassVar[bool] = False

    def __init__(
        self, optimizer: optax.GradientTransformation, circuit: Circuit, user_circuit: Circuit
    ) -> None:
        """The optimizer sees the pytree of `user_circuit`, which its masks and labels match."""
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._user_structure = jax.tree.structure(user_circuit)
        moments = jax.eval_shape(self._optimizer.init, user_circuit)
        moments, self._moment_structure = jax.tree.flatten(moments)

        def compute_placeholder_loss(circuit: Circuit) -> Array:
            return jax.tree.leaves(circuit)[0].sum()

        def run_placeholder_step(state: State) -> PyTree:
            stepped = self._apply_gradient(
                state, compute_placeholder_loss, compute_placeholder_loss
            )
            return self.create_state(state.circuit), stepped

        program = jax.make_jaxpr(run_placeholder_step)(State(circuit, moments))
        self._identity = compute_exact_digest(program) or optimizer

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GradientRule) and self._identity == other._identity

    def unflatten_state(self, state: list[Array]) -> PyTree:
        return self._moment_structure.unflatten(state)

    def create_state(self, circuit: Circuit) -> State:
        parameters = self._user_structure.unflatten(jax.tree.leaves(circuit))
        return State(circuit, jax.tree.leaves(self._optimizer.init(parameters)))

    def export_circuit(self, state: State) -> Circuit:
        return state.circuit

    def apply_step(
        self, state: State, objective: Objective, batch: Batch
    ) -> tuple[State, Float[Array, ""]]:
        # A line search evaluates the loss at other parameters, where another tier may be needed.
        state, loss = self._apply_gradient(
            state,
            lambda circuit: -objective(circuit, batch),
            lambda circuit: -objective.with_fallback()(circuit, batch),
        )
        return state, -loss

    def _apply_gradient(
        self, state: State, loss: Loss, line_search_loss: Loss
    ) -> tuple[State, Array]:
        def to_circuit(parameters: PyTree) -> Circuit:
            return jax.tree.structure(state.circuit).unflatten(jax.tree.leaves(parameters))

        parameters = self._user_structure.unflatten(jax.tree.leaves(state.circuit))
        value, gradient = jax.value_and_grad(lambda x: loss(to_circuit(x)))(parameters)
        updates, moments = self._optimizer.update(
            gradient,
            self.unflatten_state(state.optimizer),
            parameters,
            value=value,
            grad=gradient,
            value_fn=lambda x: line_search_loss(to_circuit(x)),
        )
        circuit = to_circuit(optax.apply_updates(parameters, updates))
        return State(circuit, jax.tree.leaves(moments)), value
