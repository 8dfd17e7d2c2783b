import dataclasses
import types

import equinox as eqx
import jax
import numpy as np

from fnlib.chunking import chunk


class Settings:
    scale = 2.0


class Layer(eqx.Module):
    settings: Settings = eqx.field(static=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    settings: types.SimpleNamespace = dataclasses.field(metadata={"static": True})


def test_mutated_static_field_causes_a_new_trace():
    traces, x = [], np.ones(4, np.float32)

    def scale(x, node):
        traces.append(node)
        return x * node.settings.scale

    for node in (Layer(Settings()), Record(types.SimpleNamespace(scale=2.0))):
        chunked = chunk(scale, (0, None), size=2)
        assert chunked(x, node).tolist() == [2] * 4
        traces.clear()
        chunked(x, node)
        assert not traces
        node.settings.scale = 3.0
        assert chunked(x, node).tolist() == [3] * 4
