"""The description of a circuit's variables: their names, types and categories."""

import dataclasses
from collections.abc import Hashable
from typing import Literal, NamedTuple

type Label = str | int | float | bool
type Categories = tuple[Label, ...]
type ColumnNames = tuple[Hashable, ...]
type ColumnType = Literal["category", "number", "date", "datetime", "duration", "identifier"]


class ValueRange(NamedTuple):
    """The support of a numeric variable, and its most extreme training values.

    A value outside [`lower`, `upper`] is an outlier, and is read as `minimum` or `maximum`.
    """

    lower: float
    minimum: float
    maximum: float
    upper: float
    point_masses: tuple[float, ...] = ()
    """Values that are in the support even if they are outside the bounds."""


class Variable(NamedTuple):
    """How one column of data maps to the values of one variable of a circuit."""

    name: Hashable = None
    type: ColumnType | None = None
    """The inferred type. None means that every value outside the family's support is an error."""
    categories: Categories | None = None
    """The labels of the values 0, 1, 2, ..."""
    dtype: str | None = None
    """The dtype of the training column, which samples have too."""
    time_zone: str | None = None
    origin: float = 0.0
    """The offset that is subtracted from a number in float64, before it is cast to float32."""
    resolution: float | None = None
    """The grid to which results are rounded."""
    range: ValueRange | None = None
    """In the column's own units, before `origin` is subtracted."""


@dataclasses.dataclass(frozen=True)
class Schema:
    """The variables of a circuit that has column names or labels."""

    variables: tuple[Variable, ...]
    has_names: bool = False
    library: str | None = None
    """The DataFrame library of the training data, such as "pandas"."""
    classes: Categories | None = None
    """The label of each output."""

    @property
    def names(self) -> ColumnNames | None:
        return tuple(variable.name for variable in self.variables) if self.has_names else None

    @property
    def categories(self) -> tuple[Categories | None, ...] | None:
        categories = tuple(variable.categories for variable in self.variables)
        return categories if any(categories) else None


def merge_schema(
    schema: Schema | None,
    names: ColumnNames | None,
    categories: tuple[Categories | None, ...] | None,
    variable_count: int,
) -> Schema | None:
    """Return `schema` with the given `names` and `categories`, or None if nothing is left."""
    default = Schema((Variable(),) * variable_count) if schema or names or categories else None
    schema = schema or default
    if schema is None or (schema.names, schema.categories) == (names, categories):
        return None if schema == default else schema
    for parameter, values in (("columns", names), ("levels", categories)):
        if values and len(values) != variable_count:
            raise ValueError(
                f"`{parameter}` must have one entry per variable: expected {variable_count}, "
                f"got {len(values)}."
            )
    absent = (None,) * variable_count
    variables = tuple(
        variable._replace(name=name, categories=labels and tuple(labels))
        for variable, name, labels in zip(
            schema.variables, names or absent, categories or absent, strict=True
        )
    )
    schema = dataclasses.replace(schema, variables=variables, has_names=bool(names))
    return None if schema == default else schema
