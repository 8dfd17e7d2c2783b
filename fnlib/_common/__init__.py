"""Utilities that every fnlib package may import. Not part of the public API."""

from fnlib._common.files import write_atomically
from fnlib._common.formatting import format_table
from fnlib._common.pytrees import StaticTree, is_array, is_prng_key, partition_tree
from fnlib._common.snapshots import IdentityKey, TreeSnapshotter, find_mutable_state, snapshot_value
from fnlib._common.validation import check_integer, is_integer

__all__ = [
    "IdentityKey",
    "StaticTree",
    "TreeSnapshotter",
    "check_integer",
    "find_mutable_state",
    "format_table",
    "is_array",
    "is_integer",
    "is_prng_key",
    "partition_tree",
    "snapshot_value",
    "write_atomically",
]
