"""The only module of fnlib that imports `jax._src`.

A JAX upgrade that moves a private name is fixed here. Other packages import these names from
`fnlib.jaxprs`, as `from fnlib.jaxprs import jax_internals`.
"""

from jax._src import (
    compiler,
    config,
    core,
    debugging,
    dispatch,
    distributed,
    dtypes,
    literals,
    shard_map,
    util,
    xla_bridge,
)
from jax._src.interpreters import mlir, partial_eval, pxla
from jax._src.lib import _jax as jaxlib
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax._src.mesh import empty_concrete_mesh
from jax._src.random import prng
from jax._src.sharding_impls import UnspecifiedValue, parse_flatten_op_sharding
from jax._src.sharding_impls import _internal_use_concrete_mesh as use_concrete_mesh

__all__ = [
    "UnspecifiedValue",
    "compiler",
    "config",
    "core",
    "debugging",
    "dispatch",
    "distributed",
    "dtypes",
    "empty_concrete_mesh",
    "ir",
    "jaxlib",
    "literals",
    "mlir",
    "parse_flatten_op_sharding",
    "partial_eval",
    "prng",
    "pxla",
    "shard_map",
    "use_concrete_mesh",
    "util",
    "xla_bridge",
    "xla_client",
]
