"""Summarize a circuit's folded layers as a table."""

import dataclasses
from typing import NamedTuple

from fnlib._common import format_table
from fnlib.circuits._data.encoding import compute_dtype
from fnlib.circuits._model.circuit import Circuit, check_model
from fnlib.circuits._model.fold_plan import LayerStage
from fnlib.circuits._model.indexing import PADDING
from fnlib.tuning import format_bytes

_HEADER = ["Layer", "Folds", "Arity", "Units", "Padding", "Parameters", "Memory", "For a row"]


class LayerSummary(NamedTuple):
    """One folded layer.

    Attributes:
        padding: The fraction of the folds' input slots that is padding.
        parameters: The number of parameters.
        memory: The size of the parameters in bytes.
        values: The size in bytes of the layer's output for one row.
    """

    layer: str
    folds: int
    arity: int
    units: int
    padding: float
    parameters: int
    memory: int
    values: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """The result of `summary`, which prints as a table."""

    title: str
    layers: tuple[LayerSummary, ...]

    def __repr__(self) -> str:
        totals = {
            field: sum(getattr(layer, field) for layer in self.layers)
            for field in ("folds", "parameters", "memory", "values")
        }
        total = LayerSummary("Total", arity=0, units=0, padding=0, **totals)
        rows = [_HEADER, *map(_format_layer, (*self.layers, total))]
        return f"{self.title}\n{format_table(rows, right_aligned=range(1, len(_HEADER)))}"


def summary(circuit: Circuit) -> Summary:
    """List a circuit's folded layers in execution order, with their padding and sizes.

    >>> import jax, fnlib.circuits as fc
    >>> key = jax.random.key(0)
    >>> summary(fc.build(fc.quad_tree((2, 2)), fc.Bernoulli(), fc.CP(), units=4, key=key))
    Circuit(shape=(2, 2), Bernoulli + CP + Dense, 4 units, 116 parameters)
    Layer      Folds  Arity  Units  Padding  Parameters  Memory  For a row
    Bernoulli      4             4                   16    64 B       64 B
    CP             2      2      4       0%          64   256 B       32 B
    CP             1      2      4       0%          32   128 B       16 B
    Dense          1      1      1       0%           4    16 B        4 B
    Total          8                                116   464 B      116 B

    Args:
        circuit: The circuit to describe.

    Returns:
        An object that prints as a table, and has one record per row in `layers`.
    """
    check_model(circuit)
    layers, itemsize = [], compute_dtype(circuit).itemsize
    for stage, weights in zip(circuit.plan.stages, circuit.weights, strict=True):
        name, arity, padding = type(stage.operation).__name__, 0, 0.0
        if isinstance(stage, LayerStage):
            is_padding = stage.wiring.slots == PADDING
            if stage.recurrence:
                name = f"{name} (loop)"
                is_padding &= stage.recurrence.children == PADDING
            arity, padding = is_padding.shape[1], float(is_padding.mean())
        unit_count = circuit.plan.network.nodes[stage.nodes.flat[0]].signature.units
        layer = LayerSummary(
            name,
            folds=stage.nodes.size,
            arity=arity,
            units=unit_count,
            padding=padding,
            parameters=sum(array.size for array in weights.values()),
            memory=sum(array.nbytes for array in weights.values()),
            values=stage.nodes.size * unit_count * itemsize,
        )
        layers.append(layer)
    return Summary(repr(circuit), tuple(layers))


def _format_layer(layer: LayerSummary) -> list[str]:
    return [
        layer.layer,
        *(f"{count:,}" if count else "" for count in (layer.folds, layer.arity, layer.units)),
        f"{layer.padding:.0%}" if layer.arity else "",
        f"{layer.parameters:,}",
        *map(format_bytes, (layer.memory, layer.values)),
    ]
