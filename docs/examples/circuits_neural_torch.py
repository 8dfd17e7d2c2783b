"""Train a PyTorch network that outputs a circuit's parameters, as in circuits_neural.py."""

import math

import fnlib_torch
import jax
import torch
from jax.flatten_util import ravel_pytree

import fnlib.circuits as fc

torch.manual_seed(0)
contexts, first = torch.randn(128, 1).sign(), torch.randint(2, (128,), dtype=torch.int32)
x = torch.stack([first, first ^ (contexts[:, 0] < 0)], 1)

key = jax.random.key(0)
template = fc.build(fc.linear_tree(2), fc.Bernoulli(), fc.CPTransposed(), units=4, key=key)
initial_parameters, to_circuit = ravel_pytree(template)


@fnlib_torch.to_torch
def compute_log_probs(offsets, x):
    return jax.vmap(fc.log_prob)(jax.vmap(to_circuit)(initial_parameters + offsets), x)


network = torch.nn.Sequential(
    torch.nn.Linear(1, 16), torch.nn.ReLU(), torch.nn.Linear(16, initial_parameters.size)
)
optimizer = torch.optim.Adam(network.parameters(), 0.03)
for _ in range(150):
    bits = -compute_log_probs(network(contexts), x).mean() / math.log(2)
    optimizer.zero_grad()
    bits.backward()
    optimizer.step()
print(f"{bits.item():.3f} bits per row")
assert bits < 1.05
