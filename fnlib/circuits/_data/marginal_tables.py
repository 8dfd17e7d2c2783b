"""The result of `marginals` for data with named columns."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from fnlib.circuits._data.containers import Data, get_result_order, is_traced
from fnlib.circuits._data.dataframes import ColumnUpdate, create_frame, to_named_columns
from fnlib.circuits._model.circuit import Circuit, get_variables
from fnlib.circuits._model.schema import Categories


class LabelledMarginals(np.ndarray):
    """An array of shape `(*batch, variable, category)` that can also be indexed by column name.

    Arithmetic and positional indexing return plain arrays.
    """

    _categories: Mapping[Hashable, tuple[int, Categories]] = {}
    """The index along the variable axis, and the labels, of each discrete column."""
    _data: Data = None

    def to_dict(self) -> dict[Hashable, Any]:
        """Return the distribution of each discrete column, by its name."""
        return {name: self._get_distribution(name) for name in self._categories}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._get_distribution(key)
        return np.asarray(self)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __repr__(self) -> str:
        if not self._categories:
            return repr(np.asarray(self))
        return "\n".join(f"{name!r}:\n{table}" for name, table in self.to_dict().items())

    __str__ = __repr__

    def _get_distribution(self, name: Hashable) -> Any:
        """Return a table with one column per label if the data was a table, or else a dict."""
        if name not in self._categories:
            raise KeyError(f"Expected a discrete column {list(self._categories)}, got {name!r}.")
        index, labels = self._categories[name]
        rows = np.moveaxis(np.asarray(self)[..., index, : len(labels)], -1, 0)
        columns = dict(zip(labels, rows if rows.ndim > 1 else rows.tolist(), strict=True))
        named = to_named_columns(self._data)
        if not (named and named.library and named.batch_shape == rows.shape[1:]):
            return columns
        updates = {label: ColumnUpdate(column) for label, column in columns.items()}
        return create_frame(named.library, updates, self._data)


def label_marginals(
    circuit: Circuit, x: Data, probabilities: Float[Array, "*batch variable category"]
) -> Any:
    """Order `probabilities` like the columns of `x`, and label them if those have names."""
    if is_traced(x) or to_named_columns(x) is None:
        return probabilities
    order, state_counts = get_result_order(circuit, x), circuit.plan.network.state_counts
    if is_traced(probabilities):
        return probabilities[..., order, :]
    result, variables = np.asarray(probabilities)[..., order, :], get_variables(circuit)
    result = result.view(LabelledMarginals)
    result._data = x
    result._categories = {
        variables[index].name if circuit.columns else index: (
            position,
            variables[index].categories or tuple(range(state_counts[index])),
        )
        for position, index in enumerate(order.tolist())
        if state_counts[index] and variables[index].type != "identifier"
    }
    return result
