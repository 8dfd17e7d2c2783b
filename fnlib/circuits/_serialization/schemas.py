"""Convert the parts of a schema that format version 1 lacks to and from JSON values."""

from typing import Any

from fnlib.circuits._model.schema import Schema, ValueRange, Variable

# Names and categories are stored under "columns" and "levels", as in version 1.
_STORED_FIELDS = [field for field in Variable._fields if field not in ("name", "categories")]


def describe_schema(schema: Schema) -> dict[str, Any]:
    """Return the file's "schema" entry. A variable omits the fields that have their default."""
    variables = [
        {
            field: value
            for field in _STORED_FIELDS
            if (value := getattr(variable, field)) != Variable._field_defaults[field]
        }
        for variable in schema.variables
    ]
    return {"variables": variables, "library": schema.library, "classes": schema.classes}


def parse_schema(description: dict[str, Any]) -> Schema:
    """Invert `describe_schema`."""
    variables = []
    for fields in description["variables"]:
        variable = Variable(**fields)
        if variable.range is not None:
            lower, minimum, maximum, upper, points = variable.range
            value_range = ValueRange(lower, minimum, maximum, upper, tuple(points))
            variable = variable._replace(range=value_range)
        variables.append(variable)
    classes = description["classes"] and tuple(description["classes"])
    return Schema(tuple(variables), library=description["library"], classes=classes)
