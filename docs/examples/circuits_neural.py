"""Train a network in JAX that outputs a circuit's parameters: a conditional model p(x | context).

Two bits are equal if the context is positive, and differ otherwise. Each bit is uniform, so a
model without the context, or without the dependence, scores 2 bits per row. The optimum is 1.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import fnlib.circuits as fc

rng, key = np.random.default_rng(0), jax.random.key(0)
contexts, first = rng.choice([-1.0, 1.0], (128, 1)), rng.integers(2, size=128)
x = np.stack([first, first ^ (contexts[:, 0] < 0)], 1)

# Any values of a circuit's arrays define a distribution, so the outputs need no constraint.
template = fc.build(fc.linear_tree(2), fc.Bernoulli(), fc.CPTransposed(), units=4, key=key)
initial_parameters, to_circuit = ravel_pytree(template)
network = eqx.nn.MLP(1, initial_parameters.size, width_size=16, depth=1, key=key)
optimizer = optax.adam(0.03)


def compute_loss(network):
    circuits = jax.vmap(to_circuit)(initial_parameters + jax.vmap(network)(contexts))
    return -jax.vmap(fc.log_prob)(circuits, x).mean() / jnp.log(2)


@eqx.filter_jit
def take_step(network, state):
    loss, gradient = eqx.filter_value_and_grad(compute_loss)(network)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(network, updates), state, loss


state = optimizer.init(eqx.filter(network, eqx.is_array))
for _ in range(150):
    network, state, bits = take_step(network, state)
print(f"{bits:.3f} bits per row")
assert bits < 1.05
