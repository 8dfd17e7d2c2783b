"""Recognize the columns that identify a row or a person, which samples must not reproduce."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from fnlib.circuits._data.numeric_columns import MAX_CATEGORY_COUNT, Histogram
from fnlib.circuits._data.parsing import is_placeholder

_PERSON = (
    "(first|middle|last|full|given|family|sur|nick|user|customer|client|patient|employee|person"
    "|contact|student|member|passenger|owner|driver|author)"
)
_NUMBER = "_?(number|num|no|nr)"
# It is searched in a name in snake case.
_IDENTIFIER_NAME = re.compile(
    rf"^(name$|id_)|(^|_)(id|uuid|guid|ssn|iban|(e_?mail|ip)(_address)?|{_PERSON}_?name"
    rf"|(phone|telephone|mobile)({_NUMBER})?|({_PERSON}|account|card|passport|serial){_NUMBER})$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# An e-mail address, an international phone number or an IPv4 address.
_ADDRESS = re.compile(r"[^@\s]+@[^@\s]+\.\w+|\+\d{1,3}[ (-][\d ()-]{7,}|(\d{1,3}\.){3}\d{1,3}")


def has_identifier_name(name: Hashable) -> bool:
    return bool(_IDENTIFIER_NAME.search("_".join(_WORD.findall(str(name))).lower()))


def holds_addresses(cells: Collection[Any]) -> bool:
    return 2 * sum(bool(_ADDRESS.fullmatch(str(cell))) for cell in cells) > len(cells)


def is_text_identifier(name: Hashable, counts: Mapping[Any, int]) -> bool:
    counts = {cell: count for cell, count in counts.items() if not is_placeholder(cell)}
    row_count, is_named = sum(counts.values()), has_identifier_name(name)
    if holds_addresses(counts):
        return True
    if len(counts) > MAX_CATEGORY_COUNT:
        return is_named or 2 * len(counts) > row_count
    return len(counts) == row_count >= (2 if is_named else 16)


def is_integer_identifier(name: Hashable, histogram: Histogram) -> bool:
    """Return whether a column of integers is named like a key, or numbers the rows."""
    values, counts = histogram
    if len(values) <= MAX_CATEGORY_COUNT:
        return False
    is_serial = counts.max() == 1 and np.ptp(values) < 1.5 * len(values)
    could_be_years = values[0] >= 1000 and values[-1] <= 2200
    return has_identifier_name(name) or bool(is_serial and not could_be_years)
