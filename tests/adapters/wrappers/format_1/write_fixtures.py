"""Define the `state_dict` fixtures, and write them when run as a script under fnlib 0.1.0.

`state_dicts.pt` was written by that release. Never regenerate it with a later one.
"""

from pathlib import Path

import jax
import numpy as np
import torch
from fnlib_torch import Circuit

import fnlib.circuits as fc

PATH = Path(__file__).with_name("state_dicts.pt")
FAMILIES = [fc.Categorical(3), fc.Gaussian(), fc.Categorical(2), fc.Bernoulli()]
NAMES = ["patches", "mixing", "loop", "classes", "unfolded"]


def build_circuit(name):
    graph, layer, options = {
        "patches": (fc.quad_tree((8, 8)), fc.CP(), {}),
        "mixing": (fc.poon_domingos((2, 3), 1), fc.Tucker(), {}),
        "loop": (create_deep_tree(), fc.CPTransposed(), {}),
        "classes": (fc.quad_graph((2, 2)), fc.CP(rank=2), {"outputs": 2}),
        "unfolded": (fc.linear_tree(3), fc.CP(), {"fold": False}),
    }[name]
    inputs = [FAMILIES[variable % len(FAMILIES)] for variable in range(graph.variables)]
    return fc.build(graph, inputs, layer, units=2, key=jax.random.key(0), **options)


def create_deep_tree():
    """Return a tree of three chains with different lengths."""
    regions, ends = [], []
    for variables in np.split(np.arange(36), [5, 17]):
        regions.append(fc.Region((int(variables[0]),)))
        for variable in variables[1:].tolist():
            parts = len(regions) - 1, len(regions)
            regions += [fc.Region((variable,)), fc.Region(partitions=(parts,))]
        ends.append(len(regions) - 1)
    return fc.RegionGraph((36,), (*regions, fc.Region(partitions=(tuple(ends),))))


def flatten_node_weights(module):
    """Return the parameters of a wrapped circuit in node order, which no version changes."""
    nodes = module.to_equinox().node_weights()
    return torch.tensor(np.concatenate([node[k].ravel() for node in nodes for k in sorted(node)]))


if __name__ == "__main__":
    fixtures = {}
    for name in NAMES:
        model = torch.nn.Sequential(Circuit(build_circuit(name))).requires_grad_(False)
        for parameter in model.parameters():
            parameter.normal_()
        fixtures[name] = model.state_dict(), flatten_node_weights(model[0])
    torch.save(fixtures, PATH)
