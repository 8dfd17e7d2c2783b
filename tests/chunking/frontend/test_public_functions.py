"""Every array function of `jax.numpy` and `jax.nn` is proved row-wise when it is mapped."""

import contextlib
import inspect

import jax
import jax.numpy as jnp
import pytest

from fnlib.chunking import chunk
from fnlib.chunking._frontend import row_check
from fnlib.chunking._planner.canonicalize import canonicalize
from fnlib.chunking._planner.slicing import find_all_mappings

ROW_COUNT = 7
SIGNATURES = [
    [jax.ShapeDtypeStruct((ROW_COUNT, *shape), dtype)] * argument_count
    for shape, dtype in [((5,), "float32"), ((4, 4), "float32"), ((5,), "int32")]
    for argument_count in (1, 2, 3)
]
NOT_ARRAY_FUNCTIONS = {"load", "save", "savez", "fromfile", "printoptions", "set_printoptions"}
# Under `vmap` these become grouped convolutions, which are tested on generated inputs.
UNPROVABLE = {"convolve", "correlate", "poly", "polymul"}
# These have a data-dependent `while_loop`, which the planner does not split.
UNSPLITTABLE = {"gcd", "lcm"}


def list_mapped_functions(module):
    for name, function in vars(module).items():
        is_public = not name.startswith("_") and name not in NOT_ARRAY_FUNCTIONS
        if is_public and callable(function) and not inspect.isclass(function):
            for args in SIGNATURES:
                with contextlib.suppress(Exception):  # The function takes other arguments.
                    yield name, jax.vmap(function), args, jax.make_jaxpr(jax.vmap(function))(*args)
                    break


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("module", "min_count"), [(jnp, 230), (jax.nn, 20), (jnp.linalg, 20)])
def test_mapped_function_is_proved_and_splittable(module, min_count, monkeypatch):
    monkeypatch.delattr(row_check, "find_size_dependent_output")
    functions = list(list_mapped_functions(module))
    assert len(functions) >= min_count
    for name, function, args, program in functions:
        jax.eval_shape(chunk(function, size=3, check=name not in UNPROVABLE), *args)
        eqns = canonicalize(program, is_final=True).eqns
        for eqn, mappings in zip(eqns, find_all_mappings(eqns), strict=True):
            has_rows = any(ROW_COUNT in var.aval.shape and var.aval.ndim > 1 for var in eqn.outvars)
            assert mappings or not has_rows or name in UNSPLITTABLE, (name, eqn.primitive)
