"""Validation of scalar arguments."""

import operator
from typing import Any


def is_integer(value: Any) -> bool:
    """Return whether `value` is a Python integer or a concrete integer scalar, and not a bool."""
    if isinstance(value, bool):
        return False
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def check_integer(name: str, value: Any, minimum: int | None = 1) -> int:
    """Validate an integer argument.

    Args:
        name: The parameter's name, for the error message.
        value: The argument.
        minimum: The smallest valid value, or None for no lower bound.

    Returns:
        `value` as a Python `int`.

    Raises:
        TypeError: If `value` is not an integer.
        ValueError: If `value` is less than `minimum`.
    """
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return operator.index(value)
