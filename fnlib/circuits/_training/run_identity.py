"""Identify a training run, so that a checkpoint resumes only under the same arguments."""

import ast
import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, PyTree

from fnlib._common import is_prng_key
from fnlib.circuits._training.em import EM
from fnlib.jaxprs import ClosedJaxpr, Literal, get_subjaxprs, walk_equations
from fnlib.jaxprs.digest import program_digest


@dataclasses.dataclass(frozen=True)
class RunIdentity:
    """What a run's result depends on, in the form in which checkpoints store it.

    An optax optimizer or a schedule is a closure, so it is identified by its jaxpr. The jaxpr also
    depends on library versions and on the fold order, but its constants (the hyperparameters) do
    not. So constants are always compared, and whole jaxprs wherever they are comparable.

    Attributes:
        settings: JSON values by name. The names are part of the file format.
        program_digests: The digest of the jaxpr, keyed by everything else that it depends on.
    """

    settings: dict[str, Any]
    program_digests: dict[str, str]

    def find_difference(self, saved: "RunIdentity") -> str | None:
        """Describe how `saved` differs. Settings that its writer did not record are ignored."""
        for name, value in json.loads(json.dumps(self.settings)).items():
            if (saved_value := saved.settings.get(name, value)) != value:
                if name in _OPAQUE_SETTINGS:
                    return f"it was written with a different {_OPAQUE_SETTINGS[name]}"
                return f"it has {name}={saved_value!r}, but fit got {name}={value!r}"
        for environment, digest in self.program_digests.items():
            if saved.program_digests.get(environment, digest) != digest:
                return "it was written with a different optimizer"
        return None


# Settings whose values mean nothing to a user, with their descriptions.
_OPAQUE_SETTINGS = {
    "starting circuit": "starting circuit",
    "training data": "training data set or labels",
    "validation data": "validation data set",
    "key or shuffle": "key or shuffle",
    "optimizer": "optimizer",
    "optimizer constants": "optimizer, learning rate or schedule",
}


def identify_run(
    settings: Mapping[str, Any],
    optimizer: optax.GradientTransformationExtraArgs | EM,
    model: PyTree,
) -> RunIdentity:
    """Return the identity of a run with `settings` whose `optimizer` sees the pytree `model`."""
    settings = dict(settings)
    if isinstance(optimizer, EM):
        schedules = []
        for field in dataclasses.fields(optimizer):
            if callable(value := getattr(optimizer, field.name)):
                schedules.append(value)
            value = "a schedule" if callable(value) else np.asarray(value).tolist()
            settings[f"optimizer.{field.name}"] = value
        program = jax.make_jaxpr(lambda step: [schedule(step) for schedule in schedules])(0)
    else:
        program = _trace_optimizer(optimizer, model)
    constants = list(_list_constants(program))
    settings["optimizer constants"] = _hash_values([_get_distinct_values(constants)])
    # The digest of a fixed program changes whenever `program_digest` does.
    reference = program_digest(_trace_optimizer(optax.adam(1.0), np.float32(0)))
    environment = jax.__version__, optax.__version__, reference, str(program.in_avals)
    digest = _hash_values([program_digest(program), *constants])
    return RunIdentity(settings, {_hash_values(environment): digest})


def describe_precision(precision: lax.PrecisionLike) -> str:
    """Return one name for all spellings of `precision`, such as "highest" and "float32"."""
    matrix = np.zeros((1, 1), np.float32)
    program = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(matrix)
    resolved = program.eqns[-1].params["precision"] or (lax.Precision.DEFAULT,)
    parts = resolved if type(resolved) is tuple else (resolved,)
    return ", ".join(dict.fromkeys(str(part).lower() for part in parts))


def matches_released_em(saved: RunIdentity, optimizer: EM, row_count: int, batch_size: int) -> bool:
    """Compare `optimizer` with what fnlib 0.1.0 recorded: three step sizes and the smoothing."""
    if optimizer.momentum or optimizer.rescale_flows:
        return False
    (description,) = saved.program_digests.values()
    step_sizes, smoothing = ast.literal_eval(description)

    def get_step_size(step: int) -> Any:
        if optimizer.step_size is None:
            return max(min(1, batch_size / row_count), 0.5 * (1 + step / 100) ** -0.7)
        schedule: Any = optimizer.step_size
        return schedule(jnp.asarray(step)) if callable(schedule) else schedule

    actual = [*map(get_step_size, (0, 10, 1000)), optimizer.smoothing / row_count]
    return np.allclose(actual, [*step_sizes, smoothing], rtol=1e-5, atol=0)


def _trace_optimizer(
    optimizer: optax.GradientTransformationExtraArgs, model: PyTree
) -> ClosedJaxpr:
    def compute_loss(parameters: PyTree) -> Array:
        return jax.tree.leaves(parameters)[0].sum()

    def initialize_and_update(parameters: PyTree, gradients: PyTree, state: PyTree) -> PyTree:
        extra_args = {
            "value": compute_loss(parameters),
            "grad": gradients,
            "value_fn": compute_loss,
        }
        updated = optimizer.update(gradients, state, parameters, **extra_args)
        return optimizer.init(parameters), updated

    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), model)
    state = jax.eval_shape(optimizer.init, shapes)
    return jax.make_jaxpr(initialize_and_update)(shapes, shapes, state)


def _list_constants(program: ClosedJaxpr) -> Iterator[np.ndarray]:
    nested = (inner for equation, _ in walk_equations(program) for inner in get_subjaxprs(equation))
    for closed in (program, *nested):
        atoms = [*(atom for eqn in closed.eqns for atom in eqn.invars), *closed.jaxpr.outvars]
        for value in (*closed.consts, *(atom.val for atom in atoms if isinstance(atom, Literal))):
            yield np.asarray(jax.random.key_data(value) if is_prng_key(value) else value)


def _get_distinct_values(constants: Iterable[np.ndarray]) -> np.ndarray:
    """Return the sorted values, without those that JAX's own functions insert freely."""
    values = np.concatenate([[], *(np.unique(array.real).astype(float) for array in constants)])
    return np.setdiff1d(values[np.isfinite(values)], [0, 1])


def _hash_values(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()[:32]
